"""A flag that is wrong is refused with a hint, and one that is repeated or has no effect gets a warning."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--backend cuda", "auto, cpu, torch, mlx"),
        ("--device cuda:99 --backend torch", "--device"),
        ("--device cuda:99 --method auto", "--device"),
        ("--device cuda:99 --eval", "--device"),
        ("--threads 0", "1 or more"),
        ("--max-memory 10MB", "at least"),
        ("--repo me/x", "--push"),
    ],
)
def test_an_impossible_setting_is_refused(tiny, cli, arguments, words):
    cli("convert", tiny(), *arguments.split()).refused(words)


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--bits 4", "--preset 4bit"),
        ("--q-bits=4", "--preset 4bit"),
        ("--hf-path org/model", "without a flag"),
        ("--mlx-path out", "Use -o"),
        ("--dry-run", "hubquant plan"),
    ],
)
def test_another_tools_flag_gets_the_right_hint(cli, flags, hint):
    cli("convert", *flags.split()).refused(hint)


def test_plan_names_all_the_flags_that_only_convert_takes(cli):
    outcome = cli("plan", "org/model", "--preset", "4bit", "--threads", "2", "--eval", "--push", "-o", "out")
    outcome.refused("Only `hubquant convert` takes --threads, --eval, --push, --output.")


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--preset 3bit --preset 4bit", "--preset is given 2 times, and only the last counts. For several, put commas"),
        ("-o a --output=b", "--output is given 2 times"),
        ("--stream", "--stream has no effect"),
        ("--preset mxfp4 --group-size 128", "--group-size has no effect"),
        ("--drop vision", "--drop has no effect"),
        ("--samples 8", "--samples has no effect"),
        ("--preset 3bit", "--method best loses far less"),
    ],
)
def test_a_flag_that_is_repeated_or_idle_or_ill_advised_gets_a_warning(tiny, cli, flags, warning):
    outcome = cli("convert", tiny(), *flags.split())
    assert outcome.status == 0
    assert warning in outcome.err


def test_flags_that_do_their_work_get_no_warning(tiny, cli):
    flags = "--set *.up_proj=6 --set *.down_proj=6 --group-size 32 --drop vision --drop mtp"
    assert "warning" not in cli("convert", tiny("qwen3_5"), *flags.split()).err


def test_a_tilde_that_names_no_user_is_an_ordinary_path(tiny, cli):
    assert cli("convert", tiny(), "-o", "~no-such-user/out").status == 0
    assert cli("verify", "~no-such-user/out").status == 0
    for command in ("push", "eval", "compare"):
        cli(command, "~no-such-user/missing").refused("~no-such-user/missing")


def test_a_device_that_nothing_uses_is_pointed_out(tiny, cli):
    assert "--device has no effect" in cli("convert", tiny(), "--device", "cuda:0").err
