"""A surprise on the way to Redis must not cost a job its message."""

from unittest.mock import Mock

import pytest
import redis

from lmworker.journal.claims import ClaimRequest, Claims
from lmworker.journal.outages import Outages
from lmworker.settings import Settings
from lmworker.tasks.jobs import JobRunner
from lmworker.tasks.trials import NotHere
from lmworker.transport.address import Address
from lmworker.transport.primary import Primary


def test_a_sentinel_that_forgets_the_primary_between_two_questions_is_an_outage(monkeypatch):
    forgetful = Mock(**{"execute_command.return_value": None})
    monkeypatch.setattr(redis, "Sentinel", Mock(return_value=Mock(sentinels=[forgetful])))
    primary = Primary(Address.parse("sentinel://127.0.0.1:1/0?master_name=main"))
    with pytest.raises(redis.ConnectionError, match="'main'"):
        primary.ask_sentinels()


def test_a_job_whose_claim_fails_in_an_unknown_way_is_delivered_again(caplog):
    settings = Settings()
    connection = Mock(**{"run.side_effect": TypeError("a surprise")})
    task = JobRunner(
        Mock(), connection, Claims(settings, "w", "model"), Mock(), Outages(), settings
    )
    with pytest.raises(NotHere) as raised:
        task.run(ClaimRequest("job", owner="w.1", message_id="m"), None)
    assert raised.value.retry_in == settings.lease
    assert "a surprise" in caplog.text
