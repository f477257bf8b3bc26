"""typer's help, without the Python types that it shows beside switches and arguments."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


def with_examples(*commands: str) -> dict[str, Any]:
    """The settings of a command whose help ends in these."""
    return {"cls": Command, "epilog": "\n\n".join(["Examples:", *(f"hubquant {command}" for command in commands)])}


def _without_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if parameter.param_type_name == "argument" or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None
    return parameters
