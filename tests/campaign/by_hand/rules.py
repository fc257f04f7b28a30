"""Switching single rules off, to show that the campaign would miss each. It lasts as long as the process."""

from dispatcher.engine.commands import moving
from dispatcher.engine.files import download
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.resume import identity, meanwhile, recovery
from dispatcher.engine.resume.afresh import Afresh
from dispatcher.engine.resume.decisions import Decider
from dispatcher.engine.resume.fed import Fed, Whose
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.undeclared import Undeclared
from dispatcher.engine.resume.upstream import Upstream
from dispatcher.script import library


def _in_the_runner(code):
    load = library.load
    library.load = lambda name, *folder: (f"{code}\n" if name == "main.sh" else "") + load(name, *folder)


def _returns(owner, name, value):
    setattr(owner, name, lambda *_, **__: value)


RULES = {
    "a_retry_starts_afresh": lambda: _in_the_runner("_dp_go_back_to() { :; }"),
    "a_spoilt_task_gets_its_inputs_again": lambda: _in_the_runner("_dp_changed_since() { :; }"),
    "originals_are_put_back": lambda: _returns(WayMaker, "put_inputs_back", None),
    "a_new_version_starts_afresh": lambda: _returns(WayMaker, "_left_by_itself", []),
    "a_new_command_starts_afresh": lambda: _returns(identity, "forerunners", {}),
    "no_file_is_in_an_outputs_way": lambda: _returns(WayMaker, "_in_the_way", ()),
    "what_is_replaced_is_set_aside": lambda: setattr(
        Superseded, "take", lambda self, path: (self._work_dir / path).unlink()
    ),
    "a_checkpoint_comes_with_its_outputs": lambda: (
        setattr(
            download,
            "_checkpoint_of",
            lambda task, whole=download._checkpoint_of: whole(task)._replace(patterns=task.spec.checkpoints),
        ),
        _returns(download, "_is_whole", True),
    ),
    "kept_work_asks": lambda: setattr(
        Decider,
        "_if_description_changed",
        lambda self, case, rule=Decider._if_description_changed: (
            None if case.old.has_kept_work and case.as_kept.steps == case.old.spec.steps else rule(self, case)
        ),
    ),
    "own_outputs_are_no_inputs": lambda: _returns(Products, "of_task", False),
    "own_rewritings_are_no_inputs": lambda: _returns(Afresh, "originals_for", []),
    "what_is_noticed_asks": lambda: _returns(Undeclared, "changed", []),
    "an_edit_meanwhile_asks": lambda: _returns(meanwhile, "question_about", ""),
    "old_jobs_are_stopped": lambda: _returns(moving, "stop_old_jobs", False),
    "forgotten_jobs_stop": lambda: (
        _in_the_runner("_dp_claim_is_gone() { false; }"),
        _returns(recovery, "wait_for_forgotten_jobs", None),
    ),
}
RULES_OF_GRAPHS = {
    "consumers_follow_a_new_version": lambda: _returns(Upstream, "change_for", ""),
    "a_consumer_waits_for_all_its_producers": lambda: _in_the_runner(
        "_dp_is_ready() { :; }; _dp_look_at_fed_files() { :; }"
    ),
    "an_edited_result_is_an_input": lambda: _returns(Fed, "_by", Whose.PRODUCERS),
}
