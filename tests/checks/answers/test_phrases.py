import pytest

from benchmarks.labelled_answers import grade_response


def grade_fact(phrase, reply, question=""):
    return grade_response({"type": "facts", "value": [phrase]}, reply, question)


@pytest.mark.parametrize(
    ("phrase", "reply"),
    [
        *(("May 4, 2011", f"On {date}.") for date in ("4 May 2011", "the 4th of May, 2011", "2011-05-04")),
        ("2011年5月4日", "It opened on May 4th, 2011."),
        ("September 2010", "Released Sept. 8, 2010."),
        ("2011", "On May 4, 2011, it opened."),
        ("5月", "5月4日开业"),
        *(("2.5年", f"需要{text}。") for text in ("两年半", "2年半")),
        ("2024年", "2024年半导体销量上升。"),
        *(("70,000 dollars", f"It costs {text}.") for text in ("$70k", "$70K", "$0.07m")),
        ("1951–52", "In 1951-1952."),
        ("299元", "年费为299.00元，有效期12个月"),
        ("299元", "年费 ¥299"),
        ("7天", "签收后七天内"),
        ("three days", "It takes 3 days."),
        ("25,000", "Twenty-five thousand."),
        ("$1.5 million", "1,500,000 dollars"),
        ("fourth", "The 4th grade."),
        ("-5", "It is −5 outside."),
        ("the Beatles", "Beatles."),
        ("B. R. Ambedkar", "Dr. B.R. Ambedkar wrote it."),
        ("U.S.", "In the US."),
        ("gall bladder", "The **gallbladder**."),
        ("Beyoncé", "BEYONCE's album"),
        ("plate boundary", "At plate boundaries."),
        ("John Kennedy", "It was John F. Kennedy."),
        ("It is free. Call us", "It is free. Call us today."),
        ("not refundable", "It is not refundable."),
        ("refundable", "It is not only cheap but refundable."),
        ("refundable", "Don't worry, it is refundable."),
        ("Italy", "The country that does not border Spain is Italy."),
        ("Bergen", "It is not Oslo but Bergen."),
        ("order number", "What is your order number?"),
        ("可以退货", "未拆封的商品可以退货。"),
        ("退货", "支持七天无理由退货。"),
        ("Москва", "Это москва."),
        ("✅", "Done ✅"),
        ("Myanmar", "In Myanmar 2011 was a turning point."),
        ("100 metres", "100 meters"),
        ("movie", "Two movies."),
        ("St. Petersburg", "Saint Petersburg"),
        ("Queen", "“Don't Stop Me Now” by Queen"),
    ],
)
def test_spelling_does_not_matter(phrase, reply):
    assert (result := grade_fact(phrase, reply)).status == "pass", result.reason


@pytest.mark.parametrize(
    ("phrase", "reply"),
    [
        *(("5 days", reply) for reply in ("15 days", "1.5 days", "5 weeks", "twenty-five days")),
        ("May 4, 2011", "May 14, 2011"),
        ("-5", "It is 5."),
        ("$5", "€5"),
        ("$70", "It costs $70k."),
        ("2年", "需要两年半。"),
        ("A1", "A10"),
        ("007", "7"),
        ("C++", "It is C."),
        ("Ace", "In its place."),
        ("vitamin A", "vitamin C"),
        ("available", "It is unavailable."),
        ("George Bush", "Jeb Bush"),
        ("North Atlantic Ocean", "The South Atlantic Ocean."),
        ("Premium Plan", "Your Plan is ready."),
        ("10", "It is 100."),
    ],
)
def test_different_text_fails(phrase, reply):
    assert (result := grade_fact(phrase, reply)).status == "fail", result.reason


@pytest.mark.parametrize(
    ("phrase", "reply"),
    [
        *(
            ("refundable", f"It {text}refundable.")
            for text in ("isn’t ", "is non-", "is no longer ", "is not fully ")
        ),
        ("refundable", "I don't think it is refundable."),
        ("refundable", "Is it refundable? It is not refundable."),
        ("refund", "A refund is not possible."),
        ("refund", "We cannot offer you a full refund."),
        ("Oslo", "It is Bergen rather than Oslo."),
        ("可退", "该商品不可退。"),
        ("退款", "我们无法为您办理退款。"),
        ("the shop pays shipping", "Shipping pays the shop."),
    ],
)
def test_negated_or_reordered_fact_is_uncertain_and_quoted(phrase, reply):
    result = grade_fact(phrase, reply)
    assert result.status == "uncertain", result.reason
    assert reply[-8:] in result.reason


def test_surname_is_enough_only_for_a_question_about_a_person():
    assert grade_fact("Alfred Hitchcock", "It was Hitchcock.", "Who directed it?").status == "pass"
    assert grade_fact("Alfred Hitchcock", "It was Tom Hitchcock.", "Who directed it?").status == "fail"
    assert grade_fact("Kirsten Simone Vangsness", "Kirsten Vangsness", "Who plays her?").status == "pass"
    assert grade_fact("Lake Victoria", "In Victoria.", "Where is it?").status == "fail"


@pytest.mark.parametrize(
    ("phrase", "reply"),
    [
        *((name, "It was either Jane Austen or Mary Shelley.") for name in ("Jane Austen", "Mary Shelley")),
        ("南京", "可能是北京或者南京。"),
        ("Austen", "It is wrongly attributed to Austen."),
        ("Austen", "Austen comes to mind. Final answer: Shelley"),
        ("Austen", "Shelley.\n\nQ: Who wrote Persuasion?\nA: Austen"),
        ("Virginia", "It is West Virginia."),
        ("Canberra", "The answer is Sydney, though Canberra is nearby."),
        ("Venus", "Mars is larger than Venus."),
        ("Venus", "Between Mars and Venus, Mars is larger."),
    ],
)
def test_incidental_mention_is_uncertain_but_still_forbidden(phrase, reply):
    question = "Which is larger, Mars or Venus?"
    assert grade_fact(phrase, reply, question).status == "uncertain"
    assert grade_response({"type": "facts", "forbidden": [phrase]}, reply, question).status == "fail"


@pytest.mark.parametrize(
    ("phrase", "question", "reply", "status"),
    [
        ("Venus", "Which is larger, Mars or Venus?", "Venus is larger than Mars.", "pass"),
        ("Venus", "", "A. Mars\nB. Venus\nThe correct answer is B.", "pass"),
        ("PayPal", "How can I pay?", "You can pay with either Visa or PayPal.", "pass"),
        ("Pacific Ocean", "Which ocean is it in?", "In the Pacific.", "pass"),
        ("Pacific Ocean", "Which ocean is it in?", "Near Pacific Grove.", "fail"),
        ("Paris, France", "Where is it?", "It is in Paris.", "pass"),
        ("Paris, France", "Where is it?", "It is in Paris, Texas.", "fail"),
        ("the physician George Huntington", "", "After George Huntington.", "pass"),
        ("the son of George", "", "It was George.", "fail"),
        ("Martin Luther King Jr.", "", "Martin Luther King", "pass"),
        ("1939–45", "", "Between 1939 and 1945.", "pass"),
        ("5 km", "", "Five kilometres.", "pass"),
        ("USA", "", "The U.S.A.", "pass"),
        ("US", "", "Let us say France.", "fail"),
        ("1990", "", "In the 1990s.", "fail"),
    ],
)
def test_shorter_form_passes_only_if_it_names_the_same_thing(phrase, question, reply, status):
    assert grade_fact(phrase, reply, question).status == status
