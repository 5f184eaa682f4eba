"""What the tests of the web page do in a browser."""

from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect


@contextmanager
def watched_page(context, root):
    """Yields a page that afterwards must have had no fault, and asked no other host for anything."""
    faults = []
    with context.new_page() as page:
        page.on("request", lambda sent: sent.url.startswith((root, "data:", "blob:")) or faults.append(sent.url))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("pageerror", faults.append)
        yield page
        session = context.new_cdp_session(page)
        page.goto("about:blank")
        session.send("Storage.clearDataForOrigin", {"origin": root, "storageTypes": "local_storage"})
    assert not faults


def visit(page, site, **place):
    page.goto(f"{site.link}#{urlencode(place)}")
    settle(page)


def settle(page):
    """Waits until the page shows the server's answer to the last click or key."""
    expect(page.locator("#tab:not([aria-busy]) > *")).to_be_visible()


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()
    settle(page)


def field(page, key):
    found = page.locator(f'[data-key="{key}"]')
    found.evaluate("input => input.closest('details')?.setAttribute('open', '')")
    return found


def fill(page, texts):
    for key, text in texts.items():
        found = field(page, key)
        found.select_option(text) if found.evaluate("input => Boolean(input.options)") else found.fill(str(text))
        settle(page)


def error_at(page, key):
    return page.locator(f'[data-error="{key}"]')


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choice(page, name):
    return page.get_by_role("combobox", name=name, exact=True)
