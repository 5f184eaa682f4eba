import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etude.errors import UserError
from etude.rewards import math_answer
from etude.types import Task

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

SAME = [
    ("1,234,567", "1234567"),
    ("1{,}000", "1000"),
    (r"10,\!080", "10080"),
    (r"1\,000", "1000"),
    (r"\$18.50", "18.5"),
    ("33", "033"),
    ("0", "0"),
    ("-0.0", "0"),
    (".5", r"\frac12"),
    ("3/4", r"\dfrac{3}{4}"),
    (r"-\frac{1}{4}", r"\frac{-1}{4}"),
    (r"1\frac{1}{2}", "1.5"),
    ("1 1/2", "1.5"),
    ("2½", "2.5"),
    (r"0.1\overline{6}", "1/6"),
    ("0.333333", "1/3"),
    ("1/3", "0.3333333333333333"),
    ("1.414214", r"\sqrt{2}"),
    (r"1.5 \times 10^{-3}", "0.0015"),
    ("1e3", "1000"),
    ("2,5", "2.5"),
    (r"1 - \frac{1}{\mathrm{e}}", "1 - e^{-1}"),
    ("3 million", "3,000,000"),
    ("four", "4"),
    ("４２", "42"),
    (r"28\%", "28"),
    ("28", r"28\%"),
    ("12.5 percent", "0.125"),
    (r"5 \text{ cm}^2", "5"),
    ("5 centimeters", r"5\text{ cm}"),
    ("90", r"90^\circ"),
    ("90°", r"90^{\circ}"),
    ("12th", r"12^{\text{th}}"),
    ("x = 5", "5"),
    ("5", "x=5"),
    ("3 + 4 = 7", "7"),
    (r"\frac{1}{3} \approx 0.33", r"\frac13"),
    (r"\sqrt{8}", r"2\sqrt2"),
    ("2√2", r"\sqrt{8}"),
    (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt3}{3}"),
    (r"\sqrt{3+2\sqrt{2}}", r"1+\sqrt{2}"),
    (r"3\sqrt{2} \text{ inches}", r"3\sqrt2"),
    ("pi/2", r"\frac{\pi}{2}"),
    ("2^10", "1024"),
    (r"\binom{5}{2}", "10"),
    ("(x+1)^2", "x^2+2x+1"),
    ("x² - 1", "(x-1)(x+1)"),
    ("-5i + 6", "6-5i"),
    ("2x + 3", "y = 2x + 3"),
    ("2x - y + 3 = 0", "y = 2x + 3"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
    ("(0.5, 2, -1)", r"(\frac12,2,-1)"),
    (r"\{3, 1, 2\}", r"\{1,2,3\}"),
    ("-2, 1", "1,-2"),
    (r"1 \text{ and } 2", "2, 1"),
    ("x = 1, x = 2", "1, 2"),
    (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2"),
    (r"(-∞, 0] ∪ (1, 2)", r"(-\infty,0]\cup(1,2)"),
    (r"-2 \le x \le 7", "[-2,7]"),
    ("[-2, 7]", r"x \in [-2,7]"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    ("3:4", r"\frac34"),
    (r"3:00 \text{ p.m.}", "3:00"),
    ("east", r"\text{East}"),
    (r"\textbf{(C)}\ 12", "C"),
    ("B", r"\text{(B)}"),
    ("52_8", "52_{8}"),
]
DIFFERENT = [
    ("2^{-61}", "2^{-60}"),
    ("(2^{-61}, 1)", "(2^{-60}, 1)"),
    (r"\sqrt{2} \cdot 10^{-80}", r"\sqrt{3} \cdot 10^{-80}"),
    ("142", "42"),
    ("±7", "7"),
    (r"\pm 7", "7"),
    ("-7", "7"),
    ("4:00", "3:00"),
    ("4:20", "2:10"),
    ("3:00 am", "3:00 pm"),
    ("0.0000001", "0.0000002"),
    ("100000000000000000001", "100000000000000000000"),
    ("0.33", "1/3"),
    ("3.14", r"\pi"),
    ("1 1/2", "11/2"),
    ("0.28%", "28%"),
    ("28", "0.28"),
    ("5 cm", "5 m"),
    ("3 million", "3"),
    ("2x", "2"),
    ("2i", "2"),
    (r"2\pi", "2"),
    ("5 squared", "5"),
    ("1/0", "1"),
    ("7 or 8", "7"),
    ("7, 8", "8"),
    ("x > 7", "7"),
    (r"x \ne 7", "7"),
    ("(2, 1)", "(1, 2)"),
    ("(1, 2, 3)", "(3, 2, 1)"),
    ("[0, 1]", "[0, 1)"),
    ("1", "1, 2"),
    ("1, 2, 3", "1, 2"),
    ("x^2 + 1", "x^2 - 1"),
    ("seat", r"\text{east}"),
    ("(A) or (B)", "A"),
    ("52_9", "52_8"),
    ("9^{9^{9^{9}}}", "7"),
    ("(10^{10})! + 1", "7"),
    ("1e999999999", "7"),
]
RIGHT_REPLIES = [
    ("The answer is −3.", "-3"),
    ("#### 12\nI hope that helps with all 3 parts!", "12"),
    ("#### 12 I checked it 3 times", "12"),
    ("#### 12. I checked it 3 times", "12"),
    ("#### 12\n\n#### 3. Check the result\nIt took 4 steps.", "12"),
    ("#### Step 1\nAdd 3 and 4.\n#### Step 2\nThat makes 7.", "7"),
    ("#### Final Answer\n$$\n7\n$$\nThat took 2 steps.", "7"),
    ("The answer is 5.\n#### 6\n\\boxed{7}", "7"),
    ("The answer is 5.\n#### 7", "7"),
    ("The answer is 7. It took 2 steps.", "7"),
    ("**Answer:** 7 apples in 2 bags", "7"),
    ("The answer is **7**.", "7"),
    ("Final Answer: The sum of the first 2 values of $n$ is 7.", "7"),
    ("The answer is 7, which is 2 more than before.", "7"),
    ("The answer is that she keeps $7 of her $10.", "7"),
    ("The answer is 3 cats + 4 dogs = 7 pets.", "7"),
    ("The answer is 0.5 or 1/2.", "0.5"),
    ("The answer is $1$ and $2$.", "1, 2"),
    ("The answer is Evelyn, because she ran 2 miles.", r"\text{Evelyn}"),
    ("Final Answer: The final answer is $\\frac{1}{2}$. I hope it is correct.", "0.5"),
    ("She has 3 + 4 = 7. The answer is correct.", "7"),
    ("答案是7个，共2步", "7"),
    ("<answer>7</answer> after 2 steps", "7"),
    ("<answer>From 3 and 4 she gets 7 apples.</answer>", "7"),
    ("<answer>So $\\boxed{7}$ in 2 steps</answer>", "7"),
    ("<think>\\boxed{6}</think>It is 7.", "7"),
    ("\\boxed{6}. Wait, that is wrong. \\boxed{7}", "7"),
    ("\\boxed{7}, that is \\boxed{7.0}", "7"),
    ("I put it in \\boxed{}: \\boxed{7}", "7"),
    ("\\boxed{\\boxed{7}}", "7"),
    ("\\boxed 7", "7"),
    ("\\boxed{2} and \\boxed{1}", "1, 2"),
    ("It costs $5 and then $1,250.50.", "1250.5"),
    ("She makes 9 * 2 = $<<9*2=18>>18 every day.", "18"),
    ("In 2020, 5 people came (out of many).", "5"),
    ("They have\n- 3 cats\n- 7 dogs", "7"),
    ("That leaves 10 - 3 = 7 (about 7).", "7"),
    ("Total:7", "7"),
    ("The area is 20m².", "20"),
    ("It is a 5-year plan.", "5"),
    ("He walks 2 1/2 miles.", "2.5"),
    ("The point is (1, -2).", "(1,-2)"),
    ("So we get 2x + 1.", "1+2x"),
    ("So we get \\(\\sqrt{2}\\), where $n$ is even.", r"\sqrt2"),
    ("\\boxed{7}", "Add them to get $\\boxed{7}$."),
    ("7", "3 + 4 = 7\n#### 7"),
    ("\\boxed{45}", "There are 9 rows of 5. The final answer is $45$"),
    ("\\boxed{0.5}", "Halve 1.\nFinal Answer: The final answer is $\\frac{1}{2}$. I hope it is correct."),
    ("45", "9 * 5 = 45, so the answer is 45 apples in all."),
    ("\\boxed{45}", "Each row has \\boxed{5}. The final answer is 45."),
    ("\\boxed{B}", "Only 12 fits, so the answer is (B) 12."),
    ("\\boxed{12}. No, the final answer is 83.", "83"),
    ("\\boxed{12}\nWait, I forgot the rest.\n#### 83", "83"),
    ("<answer>12</answer> Oops: \\boxed{83}", "83"),
    ("#### 12\nActually, the answer is 83.", "83"),
    ("The answer is 12. No wait, it's 83.", "83"),
    ("\\boxed{x+1}. Sorry, the answer is $x+2$.", "x+2"),
    ("\\boxed{72}. So the answer is 72 clips in 2 months.", "72"),
    ("\\boxed{72}. So the answer is in the box.", "72"),
    ("\\boxed{72}. So the answer is a multiple of 8.", "72"),
    ("\\boxed{72}. If she had sold 2 more, the answer would be 74.", "72"),
    ("\\boxed{120}, so the answer is 2 hours.", "120"),
    ("\\boxed{\\frac{1}{3}}, so the answer is 0.33.", "1/3"),
    ("\\boxed{\\sqrt{2}}. Wait, yes. The answer is about 1.4.", "\\sqrt2"),
    ("\\boxed{12}, so the answer is (B).", "12"),
    ("\\boxed{72}. Wait, the answer must be greater than 0, which holds.", "72"),
    ("\\boxed{72}. Actually, the answer is the same with 2 methods.", "72"),
    ("\\boxed{72}. Wait, maybe the answer is 9? No, that ignores May.", "72"),
    ("\\boxed{72}. Wait, the answer is 9? No, that ignores May.", "72"),
    ("\\boxed{72}. By the other rule the answer is 9, but that is wrong.", "72"),
    ("\\boxed{72}. Check: when x = 2, the answer is 9, which matches.", "72"),
    ("\\boxed{72}. The answer is 3 steps away from the question.", "72"),
    ("\\boxed{3 million}. Wait, yes. The answer is indeed $3 million$.", "3000000"),
    ("\\boxed{east}. Actually, the answer is unique.", "east"),
    ("\\boxed{12}. No, the answer is actually 83 clips for her friends.", "83"),
    ("\\boxed{The answer is no}", "The answer is no"),
    ("\\boxed{\\sqrt{10^{2000}}}", "10^{1000}"),
    ("\\boxed{72}. For May, the answer is 24.", "72"),
    ("\\boxed{72}. The answer is 6 dozen.", "72"),
    ("\\boxed{72}\nConfidence in my answer: 0.9", "72"),
    ("\\boxed{72}. But June adds 11, so the answer is 83.", "83"),
    ("\\boxed{72}. When we add June too, the final answer is 83.", "83"),
    ("#### 72\n\nQuestion: Add 2 and 3.\nAnswer: 5", "72"),
    ("<think>It is \\boxed{7}.</think>", "7"),
    ("<reasoning>3 + 4 <answer>7</answer>", "7"),
    ("I need no `<think>` tag. It is 7.", "7"),
]
WRONG_REPLIES = [
    ("", "0"),
    ("\\boxed{5!}", "5"),
    ("I do not know.", "0"),
    ("\\boxed{7} or \\boxed{8}", "7"),
    ("\\boxed{8} or \\boxed{7}", "7"),
    ("\\boxed{8}\n\\boxed{7}", "7"),
    ("It is \\boxed{8}. But maybe it is \\boxed{7}.", "7"),
    ("\\boxed{1} \\boxed{000}", "1,000"),
    ("<answer>8</answer><answer>7</answer>", "7"),
    ("<answer>5 6 7</answer>", "7"),
    ("<answer>6, 7</answer>", "7"),
    ("\\boxed{8} #### 7", "7"),
    ("#### 8\nThe answer is 7.", "7"),
    ("#### 7 or 8", "7"),
    ("The answer is 7, 8 or 9.", "7"),
    ("The answer is 7 apples or maybe 8 apples.", "7"),
    ("The answer is not 7.", "7"),
    ("The answer is 8. I first had 7.", "7"),
    ("The answer is 7 + 1.", "7"),
    ("The answer is ±7.", "7"),
    ("The answer is 142.", "42"),
    ("It is 8 or 7.", "7"),
    ("It is 3/7.", "7"),
    ("It is 2^7.", "7"),
    ("It is 0.7.", "7"),
    ("It is -$7.", "7"),
    ("We meet at 4:00.", "3:00"),
    ("We meet at 4:00.", "0"),
    ("Call it CODE7.", "7"),
    ("<think>It is 7.</think>I cannot say.", "7"),
    ("<think>Maybe it is 72 but wait", "72"),
    ("<think>\nSo \\boxed{72}. The answer is 72.\n", "72"),
    ("<think>Hm.</think><think><answer>72</answer>", "72"),
    ("[THINK]So \\boxed{72}.", "72"),
    ("<seed:think>72</seed:think>I cannot say.", "72"),
    ("<think>Maybe it is 72.</think>", "72"),
    ("\\boxed{12}. No, the final answer is 83.", "12"),
    ("\\boxed{12}\nThe final answer is 83.", "12"),
    ("The answer is 12. No wait, it's 83.", "12"),
    ("\\boxed{12}. The answer is 83.", "12"),
    ("\\boxed{9}", "There are 9 rows of 5. The final answer is $45$"),
]


def score(reply, gold, **options):
    return math_answer(reply, Task("", gold), **options)


@pytest.mark.parametrize(("answer", "gold"), SAME)
def test_two_ways_of_writing_one_value_match(answer, gold):
    assert score(f"So $\\boxed{{{answer}}}$.", gold) == 1.0
    assert score(f"<answer>{answer}</answer>", gold) == 1.0


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_different_values_do_not_match(answer, gold):
    assert score(f"So $\\boxed{{{answer}}}$.", gold) == 0.0
    assert score(f"The answer is {answer}", gold) == 0.0


@pytest.mark.parametrize(("reply", "gold"), RIGHT_REPLIES)
def test_the_answer_is_found(reply, gold):
    assert score(reply, gold) == 1.0


@pytest.mark.parametrize(("reply", "gold"), WRONG_REPLIES)
def test_a_hedge_or_a_mere_mention_earns_nothing(reply, gold):
    assert score(reply, gold) == 0.0


def test_the_unfinished_sentence_of_a_cut_off_reply_is_no_answer():
    unfinished = ["Maybe it is 72 but wait", "The answer is 72", "It is 72.", "So 72. Then add 5 to", "So 5. Then 72"]
    assert [score(reply, "72", cut_off=True) for reply in unfinished] == [0] * 5
    finished = ["So \\boxed{72}", "<answer>72</answer>", "She has 72 clips. I hope this hel", "#### 72\nNow", "72"]
    assert [score(reply, "72", cut_off=True) for reply in finished] == [1] * 5


@pytest.mark.parametrize("form", ["%s", "(%s, 1)", "y = %s"])
@pytest.mark.parametrize(
    "answer", ["(x+1)^{9999}", "(x+y+z)^{200}", r"\binom{x}{9999}", r"(1+\sqrt2)^{99999}", "(99999^{99999})^{99999}"]
)
def test_a_huge_wrong_answer_is_never_multiplied_out(answer, form, monkeypatch):
    simplified = []
    monkeypatch.setattr("etude.rewards.mathematics.symbolic.sympy_expr_eq", lambda *sides, **_: simplified.append(1))
    assert score(f"\\boxed{{{form % answer}}}", form % "x+1") == 0.0 and not simplified


def test_a_large_right_answer_still_matches():
    assert score(r"\boxed{(1+x)^{200}}", "(x+1)^{200}") == score(r"\boxed{x^{201} / x^{200} + 1}", "x+1") == 1.0
    assert score(f"\\boxed{{{'(' * 40}1+x{')' * 40}}}", "x+1") == score(r"\boxed{y = x^{21}/x^{20} + 1}", "y=x+1") == 1


def test_a_deep_answer_is_not_parsed_and_a_high_degree_is_not_solved(monkeypatch):
    tried = []
    monkeypatch.setattr("math_verify.grader.solve", lambda *equation: tried.append(equation))
    assert score(r"\boxed{x^{90} + x = 1}", "y = 2x") == 0.0
    monkeypatch.setattr("etude.rewards.mathematics.symbolic._parse", tried.append)
    assert score(f"\\boxed{{{'(1+' * 40}x{')' * 40}}}", "x+1") == 0.0 and not tried


def test_a_marked_answer_can_be_required():
    replies = ["\\boxed{7}", "<answer>7</answer>", "#### 7", "The answer is 7.", "That makes 7.", "7"]
    assert [score(reply, "7", require_marked=True) for reply in replies] == [1, 1, 1, 1, 0, 0]


def test_a_number_and_its_text_are_the_same_gold_answer():
    assert score("7", 7) == score("7", "7") == score("0", 0) == 1.0


@pytest.mark.parametrize("gold", [None, " "])
def test_a_task_without_an_answer_is_an_error(gold):
    with pytest.raises(UserError, match="answer_key"):
        score("7", gold)


def test_it_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, r"\boxed{\sqrt{12}}", r"2\sqrt{3}").result() == 1.0


def test_plain_numbers_need_no_sympy():
    code = """if True:
        import sys
        from etude.rewards import math_answer
        from etude.types import Task
        scores = [math_answer(reply, Task("", "7")) for reply in ("So 3 + 4 = 7 eggs.", "#### 8", "No idea.")]
        print(scores, sorted({"sympy", "torch", "pydantic"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[1.0, 0.0, 0.0] []"


def test_no_part_of_a_reply_is_compiled_as_python():
    score(r"\boxed{\sqrt{4}}", "2")
    compiled, listening = [], [True]
    sys.addaudithook(lambda event, args: listening and event == "compile" and compiled.append(str(args[0])))
    answers = [
        "__import__('os').getenv('48151')",
        r"\text{__import__('os').getenv('48151')}",
        r"\text{abs(48151)} + x = 2",
        r"\operatorname{abs}(48151)",
        r"\variable{48151}",
        r"x_{48151} + 48151.5",
        "48151 * (2 + 48151)",
        r"\begin{pmatrix} 48151 & \text{abs(48151)} \end{pmatrix}",
        r"\{48151, \text{abs(48151)}\}",
        r"48151\% + 48151E2",
    ]
    scores = {
        score(form % answer, gold)
        for answer in answers
        for form in ("\\boxed{%s}", "The answer is %s")
        for gold in ("7", "y = x + 1", r"\{1, 2\}")
    }
    listening.clear()
    assert scores == {0.0}
    assert [source for source in compiled if "48151" in source] == []


@pytest.mark.parametrize(
    "unit", ["\\boxed{", "{", "$", "\\(", "<answer>", "#### ", "answer is ", "9", "1 ", "1 + ", "(", " ", "\\boxed{1}"]
)
def test_a_long_degenerate_reply_scores_zero(unit):
    assert score(unit * 20_000, "7") == 0.0


FORMS = ["\\boxed{%s}", "<answer>%s</answer>", "#### %s", "The answer is %s.", "Answer: **%s**", "That makes %s."]
working = st.lists(st.sampled_from(["3 + 4 = 7.", "She has $5.", "Then 1/2 go.", "\n", "Step 2:", "$x^2$."])).map(
    " ".join
)


@seeded
@given(
    st.integers(-(10**24), 10**24), st.sampled_from(["{}", "{:,}", "{}.00", "${}$"]), st.sampled_from(FORMS), working
)
def test_an_integer_matches_itself_and_no_neighbour(value, spelling, form, before):
    digits = f"{value}.00" if spelling == "{}.00" else spelling.format(value)
    reply = f"{before}\n{form % digits}"
    assert [score(reply, str(gold)) for gold in (value, value + 1, value * 10 + 1)] == [1.0, 0.0, 0.0]


@seeded
@given(st.fractions(max_denominator=10**6), st.integers(1, 99), st.sampled_from(FORMS), st.booleans())
def test_a_fraction_matches_in_any_terms(value, factor, form, latex):
    top, bottom = value.numerator * factor, value.denominator * factor
    reply = form % (f"\\frac{{{top}}}{{{bottom}}}" if latex else f"{top}/{bottom}")
    assert score(reply, str(value)) == 1.0
    assert score(reply, str(value + Fraction(1, 10**30))) == 0.0


@seeded
@given(st.integers(0, 999), st.sampled_from(FORMS[:4]), st.integers(0, 999))
def test_chatter_after_a_marked_answer_changes_nothing(value, form, other):
    assert score(f"{form % value}\nI hope that helps with the other {other} questions.", str(value)) == 1.0


fragments = st.sampled_from([*"{}()[]$\\^_/=+-.,:%* \n0179xe−½²", "\\boxed{", "\\frac", "\\text{", "####", "answer is"])


@seeded
@given(st.text() | st.lists(fragments, max_size=12).map("".join), st.sampled_from(["7", "x+1", "(1,2)", "yes", "B"]))
def test_any_text_gets_a_verdict(reply, gold):
    assert score(reply, gold) in (0.0, 1.0)


@pytest.mark.parametrize(
    ("asked", "reply", "gold", "score"),
    [
        ("What is 9 + 5?", "9 + 5", "14", 0),
        ("What is 9 + 5?", r"\boxed{5 + 9 + 0}", "14", 0),
        ("What is 51 * 9 + 90?", "The answer is 459 + 90.", "549", 0),
        ("3 packs of 4 eggs. How many?", "We need to find 3 x 4", "12", 0),
        ("3 packs of 4 eggs. How many?", r"\boxed{3 \times 4}", "12", 0),
        ("What is 84 / 2?", "84 / 2", "42", 0),
        ("What is 2^10?", "2^{10}", "1024", 0),
        ("What is 9 + 5?", "9 + 5 = 14", "14", 1),
        ("What is 2 - 5?", "-3", "-3", 1),
        ("Is 1,000 or 5 larger?", "1,000", "1000", 1),
        ("What share is 1 of 2?", r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("Ten coins with 2 sides. How many outcomes?", r"\boxed{2^{10}}", "1024", 1),
        ("Double 1 + \\sqrt{2}.", r"\boxed{2 + 2\sqrt{2}}", r"2\sqrt{2} + 2", 1),
    ],
)
def test_copying_the_questions_arithmetic_is_no_answer(asked, reply, gold, score):
    assert math_answer(reply, Task(asked, gold)) == score
