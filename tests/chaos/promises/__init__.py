"""What must hold once the faults have stopped. Each check takes the trial, and yields a line for each breach."""

from tests.chaos.promises import clock, limits, mail, messages, money, runs

PROMISES = (
    runs.one_commit,
    runs.nothing_doubled,
    runs.nothing_lost,
    runs.nothing_stranded,
    runs.one_decision,
    runs.cancelling_is_final,
    runs.history_is_never_rewritten,
    runs.each_cluster_works_on,
    runs.each_fault_struck,
    money.money_moves_once,
    money.a_visit_is_undone_once,
    money.the_newest_is_undone_first,
    money.an_undo_waits_for_its_call,
    messages.a_message_is_stored_once,
    messages.a_message_is_taken_once,
    messages.no_message_is_missed,
    limits.no_rate_is_passed,
    limits.no_concurrency_is_passed,
    limits.lines_count_their_places,
    limits.priority_goes_first,
    limits.lanes_take_turns,
    clock.nothing_starts_early,
    clock.a_tick_starts_one_run,
    clock.no_tick_is_lost,
    mail.mail_goes_at_least_once,
    mail.a_repeated_mail_has_one_id,
)
