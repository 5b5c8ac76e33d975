from tests.support.operators_page import PAGE, current_page


def test_the_page_lists_todays_operators():
    assert PAGE.read_text() == current_page(), "run python -m tests.support.operators_page"
