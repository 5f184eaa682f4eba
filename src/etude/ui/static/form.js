// Holds the texts of the New run form, and the forms that "Start from" has replaced.
// `storable` is `slots` without its secrets, as the server last gave it. Only that is stored.
const MOST_UNDONE = 10;
let forms = recall("forms") ?? [];
const form = () => forms.at(-1) ?? { slots: {}, storable: {}, source: "nothing:" };

function storeForms() {
  const safe = forms.map(({ storable, source }) => ({ slots: storable, storable, source }));
  remember("forms", safe, true);
}

function setSlot(slot, text, mayHoldSecret = false) {
  form().slots[slot] = text;
  if (!mayHoldSecret) form().storable[slot] = text;
  storeForms();
}

function replaceForm(slots, source) {
  forms = [...forms.slice(-MOST_UNDONE), { slots, storable: {}, source }];
}

function undoForm() {
  if (forms.length > 1) forms.pop();
}
