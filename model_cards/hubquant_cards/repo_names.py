"""Puts the repos' names into a card that is published, and takes them out again to compare it with the local card."""

import re

from hubquant_cards.rendering import escape_markdown


def with_repos(card: str, name: str, model_repo: str, drafter_repo: str) -> str:
    """Return the card for publishing, with the repos' names in its title and commands. The user's edits stay."""
    model, drafter = placeholder_paths(name)
    card = _replace_title(card, name, model_repo.rpartition("/")[2])
    return card.replace(drafter, drafter_repo).replace(model, model_repo)


def without_repos(card: str, name: str, model_repo: str, drafter_repo: str) -> str:
    """Undo `with_repos`: return a published card with the local title and paths again."""
    model, drafter = placeholder_paths(name)
    card = _replace_title(card, model_repo.rpartition("/")[2], name)
    for repo, placeholder in ((drafter_repo, drafter), (model_repo, model)):
        # In Ollama's command the repo follows `hf.co/`. In a recipe's path, a GGUF file follows the repo.
        whole_repo = rf"(?:(?<![\w./-])|(?<= hf\.co/)){re.escape(repo)}(?:(?![\w./-])|(?=/\S+\.gguf))"
        card = re.sub(whole_repo, placeholder, card)
    return card


def _replace_title(card: str, old: str, new: str) -> str:
    title = rf"^# {re.escape(escape_markdown(old))}(?=(-mtp)?\r?$)"
    return re.sub(title, lambda _: f"# {escape_markdown(new)}", card, count=1, flags=re.MULTILINE)


def placeholder_paths(name: str) -> tuple[str, str]:
    """Return the paths that stand for the model and for its drafter in a card that is not published."""
    return f"path/to/{name}", f"path/to/{name}/mtp"
