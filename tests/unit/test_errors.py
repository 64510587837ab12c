import ast
import json
import pickle
import re
from pathlib import Path

import pytest

import lmworker
from lmworker import Error, InvalidRequest, errors
from lmworker.dialects.errors import describe
from lmworker.host.logs import without_content
from lmworker.journal.ending import state_after
from lmworker.journal.record import unwrap, wrap
from lmworker.protocol.events import ErrorEvent, parse_event
from lmworker.protocol.requests import GenerateFields
from lmworker.protocol.validation import validate
from lmworker.settings import ClientSettings

WHOLE = InvalidRequest("is wrong", field="stop[0]", hint="mend it")
MESSAGE = "stop[0]: is wrong; mend it"


def through_a_record(error):
    with pytest.raises(Error) as raised:
        unwrap(wrap(error))
    return raised.value


def through_an_event(error):
    event = ErrorEvent(job_id="job", seq=1, **error.as_dict())
    return parse_event(event.model_dump_json()).exception()


def through_pickle(error):
    return pickle.loads(pickle.dumps(error))


def refusal_of(**fields):
    with pytest.raises(InvalidRequest) as raised:
        validate(GenerateFields, fields, ClientSettings())
    return raised.value


def test_the_message_has_the_field_and_the_hint():
    assert (WHOLE.message, str(WHOLE)) == (MESSAGE, f"invalid_request: {MESSAGE}")


@pytest.mark.parametrize("carry", [through_a_record, through_an_event, through_pickle])
@pytest.mark.parametrize("error", [WHOLE, InvalidRequest(MESSAGE)], ids=["whole", "bare"])
def test_an_error_arrives_as_it_was_raised(carry, error):
    arrived = carry(error)
    assert (type(arrived), str(arrived)) == (InvalidRequest, str(error))
    assert (arrived.field, arrived.hint) == (error.field, error.hint)


def test_an_error_with_neither_is_stored_as_earlier_releases_stored_it():
    earlier = {"code": "invalid_request", "message": MESSAGE}
    assert json.loads(wrap(InvalidRequest(MESSAGE))) == {"error": earlier}
    event = ErrorEvent(job_id="job", seq=1, **earlier).model_dump()
    assert event == {"v": 1, "job_id": "job", "seq": 1, "type": "error", **earlier}


def test_celery_gives_the_class_only_the_text_which_is_all_that_earlier_releases_take():
    assert json.loads(state_after("job", WHOLE))["result"] == {
        "exc_module": "lmworker.errors",
        "exc_type": "InvalidRequest",
        "exc_message": [str(WHOLE)],
        "field": "stop[0]",
        "hint": "mend it",
    }


def test_the_gateway_and_the_log_go_by_the_field_and_not_by_the_message():
    lookalike = InvalidRequest("secret: words")
    assert [describe(e)[1]["error"]["param"] for e in (WHOLE, lookalike)] == ["stop[0]", None]
    assert without_content(WHOLE) == "invalid_request: stop[0]"
    assert without_content(lookalike) == "invalid_request"


def test_the_log_shows_no_phrase_that_was_sent_as_a_key():
    error = refusal_of(messages=[{"role": "user", "content": "a", "My secret": 1}])
    assert (error.field, without_content(error)) == ("messages[0].My secret", "invalid_request")


def test_a_misspelt_field_gets_a_hint():
    assert refusal_of(prompt="a", top_pp=1).hint == "did you mean 'top_p'?"


def test_no_error_names_its_field_in_its_text_alone():
    """The gateway's `param` would be null."""
    classes = {name for name, value in vars(errors).items() if isinstance(value, type)}
    opens_with_a_field = re.compile(r"""f?['"]([\w.\[\]-]|\{(place|name|field)\})+: """)
    found = [
        f"{path}:{node.lineno}"
        for path in Path(lmworker.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in classes
        if node.args and opens_with_a_field.match(ast.unparse(node.args[0]))
    ]
    assert found == []
