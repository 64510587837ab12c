from hypothesis import given
from hypothesis import strategies as st

from lmworker.runtime.engines.speculation.lookup import Lookup


def test_it_guesses_what_followed_the_longest_match():
    assert Lookup([1, 2, 3, 4, 5, 9, 3, 7, 2, 3]).guess(2, 0.1) == [4, 5]


def test_it_guesses_nothing_after_a_new_token():
    assert Lookup([1, 2, 1, 2, 3]).guess(5, 0) == []


def test_a_loop_goes_on_past_the_end_of_the_text():
    assert Lookup([55296, 200_000] * 4).guess(5, 0) == [55296, 200_000] * 2 + [55296]


def test_it_guesses_past_tokens_that_are_not_known_yet():
    lookup = Lookup([*range(20), 0, 1, 2, 3])
    assert lookup.guess_ahead(pending=1, most=2, least_odds=0) == [5, 6]
    assert lookup.guess_ahead(pending=3, most=2, least_odds=0) == [7, 8]


def test_it_learns_that_its_guesses_fail():
    ids = [0, 1, 0]
    lookup = Lookup(ids)
    assert lookup.guess(1, 0.1) == [1]
    for token in range(2, 30):
        ids += [token, 0]
        lookup.follow(ids)
    assert lookup.guess(1, 0.1) == []


@given(st.lists(st.integers(0, 3), min_size=1), st.lists(st.integers(0, 3)), st.integers(0, 7))
def test_a_guess_always_repeats_a_pair_from_the_text(prompt, answer, most):
    lookup, ids = Lookup(prompt), prompt + answer
    lookup.follow(ids)
    guesses = lookup.guess(most, 0)
    assert len(guesses) == (most if ids[-1] in ids[:-1] else 0)
    assert not guesses or (ids[-1], guesses[0]) in zip(ids, ids[1:], strict=False)  # noqa: RUF007
