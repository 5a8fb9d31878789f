import html
import json

from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp.console import rendering
from sagaflow_mcp.model.display import visible

TEXT = st.text(st.characters() | st.sampled_from("<>&\"'\\\n\r\u202e\u200b\U000e0041"))


@given(st.dictionaries(TEXT, TEXT | st.lists(TEXT | st.integers())))
def test_the_editor_hides_nothing_and_changes_nothing(arguments):
    shown = str(rendering.editable(arguments))
    assert "<" not in shown and visible(shown, keep="\n") == shown
    assert json.loads(html.unescape(shown)) == arguments


@given(TEXT)
def test_marked_text_is_only_text_and_marks(text):
    shown = str(rendering.marked(text)).replace("<mark>", "").replace("</mark>", "")
    assert "<" not in shown and html.unescape(shown) == visible(text, keep="\n\t")
