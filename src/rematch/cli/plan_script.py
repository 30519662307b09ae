"""`rematch plan SCRIPT`: start the script, wait for the plan that it leaves, and end it."""

from __future__ import annotations

from typing import Any

from rematch.cli import launch, sandboxed


def follow(words: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The plan as `text`, `json` and `html`, and whether it `fits`. Raises `ValueError` if there is none."""
    command = launch.command_line(words)
    name = next((word for word in words if word.endswith(".py")), words[0])
    name = words[words.index("-m") + 1] if not name.endswith(".py") and "-m" in words[:-1] else name
    session = launch.new_session("plan", options={**options, "name": name})
    answer = sandboxed.run(session, command)
    if "status" in answer:
        raise ValueError(_silence(**answer))
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer


def _silence(status: int, saw_torch: bool) -> str:
    if status:
        return (
            f"the script failed (exit status {status}) before its first training step: see its output above"
        )
    if not saw_torch:
        return "no Python that rematch covers imported torch; it covers those of its own environment"
    return (
        "the script ended without a training step: give it the arguments that make it train, or describe the job "
        "with --model"
    )
