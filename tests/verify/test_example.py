"""examples/verify_custom_node.py: the draft is red in parity alone, and the node is all green."""

import re

import pytest
import verify_custom_node


def test_from_a_draft_to_all_five_green(capsys):
    pytest.importorskip("torch")
    assert verify_custom_node.main() == 0
    draft, snake = capsys.readouterr().out.split("Snake\n")
    assert re.findall(r"(\w+) +RED", draft) == ["parity"]
    assert "FAIL parity[reset-between-fwd-bwd] Draft" in draft
    assert snake.count("green") == 5
