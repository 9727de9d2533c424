"""Selection of the active run of a client session."""

from ddim_demo.web.sessions import ClientSession


def test_highest_sequence_number_is_active_regardless_of_arrival_order():
    session = ClientSession(is_local=True)
    is_active = {number: session.replace_run("compare", number) for number in (1, 3, 2)}
    is_other_tab_active = session.replace_run("invert", 1)
    assert [is_active[number]() for number in (1, 2, 3)] == [False, False, True]
    assert is_other_tab_active()
