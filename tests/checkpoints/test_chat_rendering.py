"""Chat templates are rendered as in transformers, and a bad one costs only an error."""

import pytest

from hubquant.checkpoints.chat_rendering import Chat, render_chats

MESSAGES = [{"role": "user", "content": "Größe <b>"}, {"role": "assistant", "content": "Ja"}]


def test_a_prompt_is_that_of_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    template = (
        "{% for m in messages %}\n  {% if m.role == 'tool' %}{% break %}{% endif %}\n{{ m | tojson }} \n"
        "  {%- generation -%} {{ m.content }} {%- endgeneration %}\n{% endfor %}{{ eos_token }}\n"
    )
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=template, eos_token="</s>")
    assert render_chats(template, [Chat({"messages": MESSAGES, "eos_token": "</s>"})]) == [(expected, "")]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('No such role') }}", "No such role"),
        ("{% if %}", "Expected an expression"),
        ("{{ 'a' * 200000 }}", "too long"),
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "too much time",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_bad_template_gives_an_error(template, words):
    ((prompt, error),) = render_chats(template, [Chat({"messages": MESSAGES})])
    assert prompt is None
    assert words in error
