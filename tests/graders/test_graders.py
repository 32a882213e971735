"""What each built-in grader accepts and refuses. The verdicts are model-labelled."""

import asyncio
import random
import re
import signal
import string
from argparse import Namespace

import psutil
import pytest

from slimecp.generation.samples.rewards import async_rm
from slimecp.graders.math import checker as math_checker
from slimecp.sample import Sample

# grader ¦ verdict ¦ response ¦ label. For `box`, the response is the content of the box that `math` reads.
TABLE = r"""
box ¦ 1 ¦ 7. ¦ 7
box ¦ 1 ¦ 070 ¦ 70
box ¦ 1 ¦ 1,000 ¦ 1000.0
box ¦ 1 ¦ 10{,}000 ¦ 10,\!000
box ¦ 1 ¦ 1 000 000 ¦ 1000000
box ¦ 1 ¦ \$1,250.50 ¦ 1250.5
box ¦ 1 ¦ .5 ¦ \frac12
box ¦ 1 ¦ \dfrac{2}{4} ¦ 1/2
box ¦ 1 ¦ \frac{-3}{4} ¦ -\frac34
box ¦ 1 ¦ 2 1/4 ¦ 2.25
box ¦ 1 ¦ -2\frac{1}{4} ¦ -9/4
box ¦ 1 ¦ 1½ ¦ 1.5
box ¦ 0 ¦ 1 1/2 ¦ 11/2
box ¦ 0 ¦ 1 2 ¦ 12
box ¦ 0 ¦ 1,2 ¦ 12
box ¦ 1 ¦ 4e6 ¦ 4000000
box ¦ 1 ¦ 2.5\times 10^{-3} ¦ 0.0025
box ¦ 1 ¦ 1e-3 ¦ 10^{-3}
box ¦ 1 ¦ 2e-1 ¦ -1+2e
box ¦ 1 ¦ 0.1\overline{6} ¦ \frac16
box ¦ 1 ¦ 2\text{ million} ¦ 2000000
box ¦ 0 ¦ 2\text{ million} ¦ 2
box ¦ 0 ¦ 1.6e-19 ¦ 3.2e-19
box ¦ 0 ¦ 0 ¦ 10^{-8}
box ¦ 0 ¦ 0.0000001 ¦ \frac{1}{5000000}
box ¦ 0 ¦ \frac{\pi}{10^{40}} ¦ \frac{\pi}{10^{41}}
box ¦ 0 ¦ 2^{2024}+1 ¦ 2^{2024}
box ¦ 0 ¦ \sqrt{2}+10^{-50} ¦ \sqrt2
box ¦ 0 ¦ 100000000000000000001 ¦ 100000000000000000000
box ¦ 1 ¦ 5^{-40} ¦ \frac{1}{5^{40}}
box ¦ 1 ¦ 0.333333 ¦ \frac13
box ¦ 1 ¦ \frac23 ¦ 0.6666666666666666
box ¦ 1 ¦ \sqrt{2} ¦ 1.41421
box ¦ 1 ¦ 3.14159 ¦ \pi
box ¦ 0 ¦ 0.333334 ¦ \frac13
box ¦ 0 ¦ 0.33 ¦ \frac13
box ¦ 0 ¦ 1.23456e6 ¦ 1234561
box ¦ 0 ¦ -7 ¦ 7
box ¦ 0 ¦ 2(3) ¦ 5
box ¦ 0 ¦ \frac{1}{0} ¦ \frac{2}{0}
box ¦ 1 ¦ 90^\circ ¦ 90
box ¦ 1 ¦ 90 ¦ 90^{\circ}
box ¦ 1 ¦ 25°C ¦ 25^\circ
box ¦ 1 ¦ 5\text{ cm} ¦ 5
box ¦ 1 ¦ 5cm ¦ 5 \text{ centimeters}
box ¦ 1 ¦ \text{5 apples} ¦ 5
box ¦ 1 ¦ 18 dollars ¦ \$18
box ¦ 1 ¦ 9.8\,\mathrm{m/s^2} ¦ 9.8
box ¦ 1 ¦ 4\pi\text{ square feet} ¦ 4\pi \text{ ft}^2
box ¦ 1 ¦ 12^{\text{th}} ¦ 12
box ¦ 0 ¦ 5\text{ cm} ¦ 5\text{ m}
box ¦ 0 ¦ 5\text{ or more} ¦ 5
box ¦ 0 ¦ 5\text{ is wrong} ¦ 5
box ¦ 0 ¦ 5\text{ thirds} ¦ 5
box ¦ 0 ¦ \text{not } 5 ¦ 5
box ¦ 1 ¦ 40\% ¦ 40
box ¦ 1 ¦ 40\% ¦ 0.4
box ¦ 1 ¦ \frac25 ¦ 40%
box ¦ 0 ¦ 0.4\% ¦ 40\%
box ¦ 0 ¦ 4t ¦ 4
box ¦ 0 ¦ 4 ¦ 4m
box ¦ 0 ¦ 4 abc ¦ 4
box ¦ 0 ¦ 4\mathrm{i} ¦ 4
box ¦ 0 ¦ 3s ¦ 3d
box ¦ 0 ¦ 2R ¦ 2r
box ¦ 0 ¦ x' ¦ x
box ¦ 0 ¦ a_1 ¦ a_2
box ¦ 0 ¦ x ¦ |x|
box ¦ 0 ¦ x ¦ \sqrt{x^2}
box ¦ 0 ¦ BDAC ¦ ABCD
box ¦ 0 ¦ B, A, C ¦ A, B, C
box ¦ 0 ¦ listen ¦ \text{silent}
box ¦ 1 ¦ \text{Yes} ¦ yes
box ¦ 1 ¦ \text{(C)} ¦ C
box ¦ 1 ¦ \textbf{(C)}\ 12 ¦ 12
box ¦ 1 ¦ ba ¦ ab
box ¦ 0 ¦ 4:30 ¦ 2:15
box ¦ 0 ¦ 4:30 ¦ \frac{2}{15}
box ¦ 0 ¦ 9:15\text{ a.m.} ¦ 9:15\text{ p.m.}
box ¦ 1 ¦ 09:15 PM ¦ \text{9:15 p.m.}
box ¦ 1 ¦ 3 : 4 ¦ 3:4
box ¦ 0 ¦ 52_8 ¦ 52_7
box ¦ 0 ¦ 52 ¦ 52_8
box ¦ 1 ¦ 1a_{16} ¦ 1A_{16}
box ¦ 1 ¦ 52_{8} ¦ 52_8
box ¦ 1 ¦ 2\sqrt3 ¦ \sqrt{12}
box ¦ 1 ¦ \frac{1}{\sqrt2} ¦ \frac{\sqrt{2}}{2}
box ¦ 1 ¦ \sqrt{3+2\sqrt2} ¦ 1+\sqrt2
box ¦ 1 ¦ \frac\pi2 ¦ π/2
box ¦ 1 ¦ (x+1)^2 ¦ $x^2+2x+1$
box ¦ 1 ¦ x(x+1) ¦ x²+x
box ¦ 1 ¦ 0.1x ¦ \frac{x}{10}
box ¦ 1 ¦ \frac{1}{1+i} ¦ \frac12-\frac{i}{2}
box ¦ 1 ¦ 2\ln 2 ¦ \ln 4
box ¦ 1 ¦ 2\sin x\cos x ¦ \sin(2x)
box ¦ 1 ¦ e^{2x} ¦ (e^x)^2
box ¦ 1 ¦ a+dx ¦ xd+a
box ¦ 1 ¦ +\infty ¦ \infty
box ¦ 0 ¦ -\infty ¦ \infty
box ¦ 1 ¦ 2^{10} ¦ 1024
box ¦ 1 ¦ \sqrt{4} ¦ 2
box ¦ 0 ¦ 17\times 23 ¦ 391
box ¦ 0 ¦ \frac12+\frac13 ¦ \frac56
box ¦ 0 ¦ \sum_{n=1}^{10} n^2 ¦ 385
box ¦ 0 ¦ \prod_{k=1}^{4} k ¦ 24
box ¦ 0 ¦ \int_0^\pi x\,dx ¦ \frac{\pi^2}{2}
box ¦ 0 ¦ \lim_{n\to\infty}(1+1/n)^n ¦ e
box ¦ 0 ¦ \frac{d}{dx}x^2 ¦ 2x
box ¦ 0 ¦ \operatorname{lcm}(4,6) ¦ 12
box ¦ 0 ¦ 3^{100} \bmod 7 ¦ 4
box ¦ 0 ¦ \binom{10}{3} ¦ 120
box ¦ 0 ¦ 5! ¦ 120
box ¦ 0 ¦ \lfloor \pi \rfloor ¦ 3
box ¦ 0 ¦ \cos\frac{\pi}{4} ¦ \frac{\sqrt2}{2}
box ¦ 0 ¦ \log_2 8 ¦ 3
box ¦ 0 ¦ \begin{vmatrix}1&2\\3&4\end{vmatrix} ¦ -2
box ¦ 0 ¦ 2x+1=7 ¦ x=3
box ¦ 0 ¦ 2x>4 ¦ x>2
box ¦ 1 ¦ 120 ¦ \binom{10}{3}
box ¦ 1 ¦ \binom{10}{7} ¦ \binom{10}{3}
box ¦ 1 ¦ 12 ¦ \gcd(84,36)
box ¦ 1 ¦ \sum_{j=1}^{100} j ¦ \sum_{k=1}^{100} k
box ¦ 1 ¦ x = 3 ¦ 3
box ¦ 1 ¦ 3 ¦ x=3
box ¦ 1 ¦ 3 = x ¦ x=3
box ¦ 1 ¦ f(2) = 6\cdot 7 = 42 ¦ 42
box ¦ 1 ¦ \sqrt2 \approx 1.414 ¦ \sqrt{2}
box ¦ 0 ¦ 5 \approx 9 ¦ 9
box ¦ 0 ¦ y=3 ¦ x=3
box ¦ 0 ¦ 2x=4 ¦ 4
box ¦ 0 ¦ 1=2=3=4 ¦ 4
box ¦ 0 ¦ x=3=4 ¦ 4
box ¦ 0 ¦ x \ne 4 ¦ 4
box ¦ 0 ¦ x > 4 ¦ 4
box ¦ 1 ¦ 2x-y+1=0 ¦ y=2x+1
box ¦ 1 ¦ y = 1+2x ¦ y=2x+1
box ¦ 0 ¦ y=2x+2 ¦ y=2x+1
box ¦ 0 ¦ 1 ¦ x^2+y^2=1
box ¦ 1 ¦ 2 < x ¦ x>2
box ¦ 1 ¦ -1 < x \leq 3 ¦ (-1,3]
box ¦ 1 ¦ x\in[2,\infty) ¦ x \geq 2
box ¦ 1 ¦ x>2 \text{ or } x<1 ¦ (-\infty,1)\cup(2,+\infty)
box ¦ 0 ¦ x>2 \text{ and } x<1 ¦ x<1 \text{ or } x>2
box ¦ 0 ¦ x \ge 2 ¦ x>2
box ¦ 0 ¦ y>2 ¦ x>2
box ¦ 1 ¦ \left(1, \frac12\right) ¦ (1,0.5)
box ¦ 1 ¦ (x,y)=(1,2) ¦ (1,2)
box ¦ 1 ¦ x=1, y=2 ¦ (1,2)
box ¦ 1 ¦ y=2, x=1 ¦ x=1,y=2
box ¦ 0 ¦ 2, 1 ¦ x=1,y=2
box ¦ 0 ¦ (2,1) ¦ (1,2)
box ¦ 0 ¦ (1, 2] ¦ (1,2)
box ¦ 0 ¦ \{1,2\} ¦ (1,2)
box ¦ 1 ¦ \{1, 2\} ¦ \{2,1\}
box ¦ 1 ¦ x=2 \text{ or } x=-1 ¦ -1, 2
box ¦ 1 ¦ 1\pm\sqrt2 ¦ 1-\sqrt{2}, 1+\sqrt{2}
box ¦ 1 ¦ x = \pm 100 ¦ -100,100
box ¦ 1 ¦ \varnothing ¦ \emptyset
box ¦ 0 ¦ \pm 2 ¦ 2
box ¦ 0 ¦ 3 or 4 ¦ 4
box ¦ 0 ¦ 1, 2, 3 ¦ 1, 2
box ¦ 1 ¦ \begin{bmatrix}1/2\\ 2\end{bmatrix} ¦ \begin{pmatrix} 0.5 \\ 2 \end{pmatrix}
box ¦ 0 ¦ \begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ \begin{pmatrix}1&3\\2&4\end{pmatrix}
box ¦ 1 ¦ 42 ¦ so \boxed{42}
box ¦ 1 ¦ 18 ¦ She makes 9 * 2 = 18.⏎#### 18
box ¦ 1 ¦ 7 ¦ ["6", "7"]
box ¦ 0 ¦  ¦ 7
math ¦ 0 ¦ it is 42 ¦ 42
math ¦ 0 ¦ \boxed{42} no, \boxed{4 ¦ 42
deepscaler ¦ 1 ¦ \boxed{1}</think>\boxed{2} ¦ 2
deepscaler ¦ 0 ¦ \boxed{2}</think>done ¦ 2
deepscaler ¦ 1 ¦ ###Response \boxed{2} ¦ 2
deepscaler ¦ 0 ¦ \boxed{2} ¦ 2
dapo ¦ 1 ¦ Answer: $17$.<|im_end|> ¦ 17
dapo ¦ 1 ¦ **Answer:** 17. ¦ 17
dapo ¦ 1 ¦ Final **Answer**: **17** ¦ 17.0
dapo ¦ 1 ¦ Answer: \(17\) (one for each row) ¦ 17
dapo ¦ 1 ¦ Answer: There are $17$ ways ¦ 17
dapo ¦ 1 ¦ Answer: The total is 17 ¦ 17
dapo ¦ 1 ¦ Answer:⏎\[⏎\boxed{17}⏎\] ¦ 17
dapo ¦ 1 ¦ Answer: 17 marbles⏎I hope this helps. ¦ 17
dapo ¦ 0 ¦ Answer: $17$ or $18$ ¦ 17
dapo ¦ 0 ¦ Answer: $17$, $18$ ¦ 17
dapo ¦ 0 ¦ Answer: 17 (or perhaps 18) ¦ 17
dapo ¦ 0 ¦ Answer: it is not $17$ ¦ 17
dapo ¦ 0 ¦ Answer: -$17$ ¦ 17
dapo ¦ 0 ¦ Answer: 1, 7 ¦ 17
dapo ¦ 0 ¦ Answer: 15=16=17 ¦ 17
dapo ¦ 0 ¦ Answer: 17a ¦ 17
boxed_dapo ¦ 1 ¦ so \boxed{17} ¦ 17
f1 ¦ 0.8 ¦ The red, red fox ¦ a red fox
f1 ¦ 0 ¦ yes indeed ¦ yes
f1 ¦ 1 ¦ Oslo<|im_end|>⏎<|endoftext|> ¦ Oslo
f1 ¦ 1 ¦ Oslo</s> ¦ Oslo
f1 ¦ 1 ¦ NYC ¦ ['New York' 'NYC']
boxed_f1 ¦ 1 ¦ many words \boxed{red fox} ¦ red fox
gpqa ¦ 1 ¦ A is tempting</think>The answer is (C). Not D. ¦ C
gpqa ¦ 1 ¦ Answer: b ¦ B
gpqa ¦ 1 ¦ The answer is a guess: B ¦ B
gpqa ¦ 1 ¦ **Answer: D**⏎Option C is wrong. Choice A ignores friction. ¦ D
gpqa ¦ 0 ¦ **Answer: D**⏎Option C is wrong. ¦ C
gpqa ¦ 1 ¦ The answer is B, and A is wrong. ¦ B
gpqa ¦ 1 ¦ The answer is B. If the answer is A, energy is lost. ¦ B
gpqa ¦ 1 ¦ Answer: B⏎Answer A is incorrect. ¦ B
gpqa ¦ 1 ¦ \boxed{\text{C}}, as option D needs a catalyst ¦ C
gpqa ¦ 1 ¦ The correct option is C. Option D needs a catalyst. ¦ C
gpqa ¦ 1 ¦ Option C fits. Options A and B are wrong, and option D doesn't. ¦ C
gpqa ¦ 1 ¦ B is correct, unlike A ¦ B
gpqa ¦ 1 ¦ C⏎⏎Option A describes a gas. ¦ C
gpqa ¦ 1 ¦ B, I think. A photon has no mass. ¦ B
gpqa ¦ 1 ¦ The answer is A. Wait, no. The answer is C. ¦ (C)
gpqa ¦ 0 ¦ The answer is not A. ¦ A
gpqa ¦ 0 ¦ Answer: A or B ¦ A
gpqa ¦ 0 ¦ Answer: A or B ¦ B
gpqa ¦ 0 ¦  ¦ A
"""
ROWS = [[cell.replace("⏎", "\n") for cell in line.split(" ¦ ")] for line in TABLE.strip().splitlines()]


@pytest.fixture(autouse=True, scope="module")
def workers_stop():
    yield
    math_checker.stop_workers()


def score(grader, response, label):
    if grader == "box":
        grader, response = "math", rf"first \boxed{{99}}, then \boxed{{{response}}}."
    reward = asyncio.run(async_rm(Namespace(rm_type=grader), Sample(response=response, label=label)))
    return reward["acc"] if isinstance(reward, dict) else reward


@pytest.mark.parametrize(("grader", "verdict", "response", "label"), ROWS)
def test_verdict(grader, verdict, response, label):
    assert score(grader, response, label) == pytest.approx(float(verdict))


FORMS = r"""
# ¦ -# ¦ #.# ¦ 0.000000# ¦ #.#e-1# ¦ # \times 10^{-2#} ¦ \frac{#}{97} ¦ #\sqrt{#} ¦ \frac{#\pi}{10^{3#}} ¦ 2^{#}+#
#@ ¦ #@^2+#@ ¦ \frac{@}{#}-@_# ¦ #+#i ¦ (#, -#@) ¦ [#, 1#0) ¦ \{#, #@\} ¦ #_{1#} ¦ 1#:#0 ¦ @ = #.# ¦ @ \le # ¦ @@@@
#\text{ cm} ¦ #^\circ ¦ #\% ¦ \begin{pmatrix}#&@\\#&#\end{pmatrix} ¦ \sqrt{@}+e^{#} ¦ \ln(#@)
"""


@pytest.mark.parametrize("form", re.split(" ¦ |\n", FORMS.strip()))
def test_a_changed_digit_or_symbol_is_never_accepted(form):
    """In a form, # stands for digits and @ for a letter."""
    draw = random.Random(form)
    alphabets = {"#": "123456789", "@": string.ascii_letters}
    for _ in range(12):
        slots = list(re.sub("(?<![{_1-3])#", lambda _: "#" * draw.randint(1, 3), form))
        label = [draw.choice(alphabets.get(slot, slot)) for slot in slots]
        place = draw.choice([place for place, slot in enumerate(slots) if slot in alphabets])
        answer = label.copy()
        answer[place] = draw.choice([each for each in alphabets[slots[place]] if each.lower() != label[place].lower()])
        answer, label = "".join(answer), "".join(label)
        assert score("box", f"{label}.", label) == 1, label
        assert score("box", answer, label) == score("dapo", f"Answer: ${answer}$", label) == 0, (answer, label)


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("Beyonce\u0301", "Beyonc\u00e9"),
        ("\u201cO\u2019Neill\u201d\u2026", "O'Neill"),
        ("\uff34\uff4f\uff4b\uff59\uff4f\u3002", "tokyo"),
        ("STRASSE", "Stra\u00dfe"),
        ("of\u00ad\ufb01ce\u00a0hours\u200b", "office hours"),
    ],
)
def test_f1_takes_the_same_text_in_another_unicode_form_as_equal(response, label):
    assert score("f1", response, label) == 1


def test_a_worker_that_died_costs_no_right_answer_its_reward(monkeypatch):
    right = (r"2\sqrt{3}", r"\sqrt{12}")
    assert score("box", *right) == 1
    for worker in psutil.Process().children():
        if any(word.endswith("worker.py") for word in worker.cmdline()):
            worker.kill()
    assert score("box", *right) == 1

    exchange, victims = math_checker._exchange, [signal.SIGKILL]

    def killed_at_work(worker, request):
        if request and victims:
            worker.send_signal(victims.pop())
        return exchange(worker, request)

    monkeypatch.setattr(math_checker, "_exchange", killed_at_work)
    assert (score("box", *right), victims) == (1, [])
