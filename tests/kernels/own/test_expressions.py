import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tuner._core.errors import InputError
from tuner._core.hardware import ceil_div
from tuner._core.plan import evaluate
from tuner._kernels.own.expressions import Formula, Word

KNOBS, SIZES = ("BM", "BN"), ("m", "k")
NAMES = (*KNOBS, *SIZES, "MODE")
ARITHMETIC = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "(-{} + {})"]
ARITHMETIC += ["min({}, {})", "max({}, {})", "ceil_div({}, {})"]
LOGIC = ["({} < {})", "({} == {})", "({} and {})", "({} or not {})", "({} if {} else 7)", "(0 <= {} < {})"]
LOGIC += ["({} in (1, {}))", "({} ** 2 >> 1 != {} << 1)"]
given_values = st.fixed_dictionaries({name: st.integers(1, 99) for name in (*KNOBS, *SIZES)})


def written(forms):
    def joined(parts):
        return st.builds(str.format, st.sampled_from(forms), parts, parts)

    return st.recursive(st.sampled_from([*KNOBS, *SIZES]) | st.integers(0, 9).map(str), joined, max_leaves=5)


def by_python(text, values):
    try:
        return eval(text, {"ceil_div": ceil_div}, values)
    except ZeroDivisionError:
        assume(False)


def parse(text):
    return Formula.parse("here", text, NAMES)


@settings(max_examples=300)
@given(written(ARITHMETIC + LOGIC), given_values)
def test_it_means_what_python_does(text, values):
    expected = by_python(text, values)
    assert parse(text).number(values) == expected


@settings(max_examples=300)
@given(written(ARITHMETIC), given_values)
def test_a_plan_gives_the_same_once_the_sizes_are_known(text, values):
    expected = by_python(text, values)
    assert evaluate(parse(text).expression({name: values[name] for name in KNOBS}), values) == expected


@settings(max_examples=300)
@given(
    st.sampled_from(["{} < {}", "{} <= {}", "{} > {}", "{} >= {}", "{} == {}", "{} % BM == 0 and 3 < {} <= m"])
    | st.just("BM > 50 or {} > {}"),
    written(ARITHMETIC),
    written(ARITHMETIC),
    given_values,
)
def test_preconditions_hold_just_where_their_text_does(form, left, right, values):
    by_python(f"{left} + {right}", values)
    rules = parse(text := form.format(left, right)).preconditions({name: values[name] for name in KNOBS})
    assert all(rule.holds(values) for rule in rules) == bool(by_python(text, values))


@settings(max_examples=500)
@given(
    st.text(max_size=12) | st.lists(st.sampled_from([*"()+-*/%<>=,.[]'\\#\0", *NAMES, "9", " if ", "min"])).map("".join)
)
def test_any_text_gives_a_value_or_a_message(text):
    try:
        assert isinstance(parse(text).value(dict.fromkeys(NAMES, 3)), int | Word)
    except InputError as error:
        assert str(error).startswith("here")


def test_a_word_is_compared():
    formula = parse("4 if MODE == 'padded' else 0")
    assert [formula.number({"MODE": Word(mode)}) for mode in ("padded", "plain")] == [4, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').system('true')", "not allowed"),
        ("m.real", "not allowed"),
        ("[x for x in m]", "not allowed"),
        ("1.5 * m", "not allowed"),
        ("min(m)", "of two values"),
        ("m / BM", "ceil_div"),
        ("BM > 1 && BN > 1", "with and, or and not"),
        ("bm * 2", "unknown name 'bm'. Did you mean 'BM'?"),
        ("MODE + 1", "uses the word 'padded' as a number"),
        ("8 // (BM - 16)", "divides by zero. Here BM = 16."),
        ("9 ** 9 ** 9", "from 0 to 63"),
        ("BM ** 60", r"beyond 2\*\*62"),
        ("1 if m > 8 else 2", "decides on a call's sizes"),
        ("-" * 400 + "1", "over 100 terms"),
        ("(" * 30 + "m" + " % k)" * 30, "over 100 terms"),
        ("1" * 10**6, "over 500 characters"),
        (2.5, "whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text).expression({"BM": 16, "MODE": Word("padded")})


@pytest.mark.parametrize("text", ["m != 3", "m > 8 or k > 8", "m"])
def test_what_a_plan_cannot_check_is_no_precondition(text):
    with pytest.raises(InputError, match="cannot be checked at each call"):
        parse(text).preconditions({})
