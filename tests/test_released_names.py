"""What a release's manual shows stays importable from where it was."""

import importlib

import pytest

RELEASED = {
    "dispatcher": "CancelledError ChangeError ConfigError DispatcherError Job JobRecord JobStatus Machine RecordError "
    "RemoteError Resources Submission Task TaskResult TasksFailedError __version__",
    "dispatcher.compat": "Dispatcher disable enable install",
    "dispatcher.config.checking": "Option Required at_least one_of one_line",
    "dispatcher.config.units": "clock",
    "dispatcher.contexts.base": "Context ShellContext Reply",
    "dispatcher.contexts.offline": "OfflineContext",
    "dispatcher.contexts.retrying": "persist",
    "dispatcher.contexts.shelf": "Shelf Cache CacheEntry Source Output",
    "dispatcher.contexts.store": "StoreContext",
    "dispatcher.contexts.transfer": "Inbox Outbox",
    "dispatcher.errors": "RemoteError TryLaterError UnknownOutcomeError QueueFullError UserLimitError ConfigError",
    "dispatcher.machines.base": "JobVariables",
    "dispatcher.machines.flags": "UserFlags array_variables",
    "dispatcher.machines.scheduler": "Scheduler CommandMachine Listed chunks needs_names job_label "
    "directive_word any_of",
    "dispatcher.model": "Launch JobRef Run Observation QueuedJob Presence Cause Parcel Want",
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_is_where_it_was(module):
    assert set(RELEASED[module].split()) - set(vars(importlib.import_module(module))) == set()
