"""Write an export's model card, README.md, and its headway.json. Both may be published, so neither holds a path."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

import headway
from headway.config.command import Command
from headway.config.export import ExportDetails
from headway.config.settings import Settings
from headway.controller.shipping import scores
from headway.controller.shipping.markdown import block, code, public, short_name, table
from headway.controller.shipping.snippet import snippet
from headway.errors import InputError
from headway.model_ref import ModelRefs
from headway.store import exported, files, fork, prompting
from headway.store.folder import RunFolder
from headway.store.settings import restored

_HUB_DATA = re.compile(r"hf:(?://datasets/)?(\w[\w.-]*/\w[\w.-]*)", re.A)


def write(folder: Path, command: Command, sources: ModelRefs) -> list[str]:
    """Write both files into the folder that holds the weights, and return any warnings."""
    card = _Card(folder, command, sources)
    marker = {
        "step": command.step,
        "fingerprint": exported.fingerprint(command),
        "base_model": card.hub_base,
        "prompting": card.prompting,
    }
    files.write_durably(folder / exported.NAME, files.json_bytes(marker))
    files.write_durably(folder / "README.md", card.text().encode())
    return card.warnings


class _Card:
    """What is to be said of one export."""

    def __init__(self, folder: Path, command: Command, sources: ModelRefs) -> None:
        assert command.target
        details: ExportDetails = command.details
        self._folder = folder
        self._command = command
        self._run = RunFolder(details.run)
        self._stored = self._run.settings()
        self._name = details.push.repository if details.push else command.target.name
        self._is_adapter = (folder / "adapter_config.json").exists()
        self._root = sources.policy.root
        self.warnings: list[str] = []
        self.hub_base = exported.hub_ancestor(self._root.name) or exported.hub_ancestor(self._stored["model"])
        self.prompting = self._prompting()

    def text(self) -> str:
        step = self._command.step
        kind = "A LoRA adapter" if self._is_adapter else "A model"
        local_base = short_name(self._root.name) if self._is_adapter and not self._root.revision else None
        trusted = self._command.config.trust_remote_code
        program = snippet(self._folder, self._name, self.prompting, local_base=local_base, trusted=trusted)
        parts = [
            f"---\n{self._front_matter()}\n---",
            f"# {code(self._name)}",
            f"{kind}, trained with headway.",
            "## Training",
            table(["", ""], self._facts()),
        ]
        if system := self.prompting.get("system_prompt"):
            parts += ["## System prompt", block(system, "text")]
        parts += ["## Scores", scores.section(self._run.path, step), "## Use", block(program, "python")]
        if prompting.has_tools(self._stored):
            parts.append("It was trained with tools, an environment or an agent, which this program does not offer.")
        return "\n\n".join(parts) + "\n"

    def _prompting(self) -> Settings:
        """Return how the model was prompted, as far as that may be published."""
        settings = prompting.of_run(self._run)
        has_template = any(self._folder.glob("*chat_template*"))
        settings.setdefault("chat", has_template)
        arguments: Settings = {}
        for name, value in settings.get("chat_template_args", {}).items():
            try:
                known = restored({"chat_template_args": {name: value}})["chat_template_args"]
                files.json_bytes(known)
                arguments |= known
            except (InputError, TypeError):
                self.warnings.append(f"The model card leaves out chat_template_args.{name}, which is no plain value.")
        settings["chat_template_args"] = arguments
        shown: Settings = public(settings)
        for name in settings:
            if shown[name] != settings[name]:
                self.warnings.append(f"The model card hides a secret, or your home folder, in {name}.")
        return shown

    def _front_matter(self) -> str:
        relation = "adapter" if self._is_adapter and self._root.revision else "finetune"
        algorithm = re.sub(r"[^\w+-]", "-", self._stored["algorithm"]["name"])
        data_sets = [found[1] for name in _names(self._stored["data"]) if (found := _HUB_DATA.match(name))]
        data = ModelCardData(
            base_model=self.hub_base,
            base_model_relation=relation if self.hub_base else None,
            library_name="peft" if self._is_adapter else "transformers",
            pipeline_tag="image-text-to-text" if self._command.record.get("pictures") else "text-generation",
            datasets=list(dict.fromkeys(data_sets)) or None,
            tags=["headway", algorithm, *(["lora"] if self._is_adapter else [])],
        )
        return str(data.to_yaml())

    def _facts(self) -> Iterator[tuple[str, str]]:
        stored = self._stored
        record = self._command.record
        began_with = stored["model"]
        if self.hub_base:
            commit = self._command.pinned.get(self.hub_base)
            yield "Base model", code(self.hub_base) + (f" at commit {code(commit[:12])}" if commit else "")
        if began_with != self.hub_base:
            yield "Started from", _model_name(began_with)
        if origin := fork.origin_of(self._run.path):
            earlier = ", ".join(_rewards(origin.settings))
            at = f"{code(short_name(str(origin.run)))} at step {code(origin.step)}"
            yield "Forked from", f"{at}, whose rewards were {earlier}" if earlier else at

        rows = record.get("data", {}).get("rows")
        yield "Data", _data(stored["data"]) + (f": {rows:,} rows" if rows else "")
        if held_out := _held_out(stored.get("eval", {})):
            yield "Held out", held_out
        yield "Algorithm", code(stored["algorithm"]["name"])
        if teacher := stored.get("teacher"):
            yield "Teacher", _model_name(teacher["model"]) if teacher.get("model") else "a model on a server"
        if rewards := list(_rewards(stored)):
            yield "Rewards in evaluation" if stored["algorithm"]["name"] == "sft" else "Rewards", ", ".join(rewards)
        if tools := record.get("identity", {}).get("tools"):
            yield "Tools", ", ".join(map(code, tools))
        yield "Steps", str(self._command.step)
        yield "Prompts in a step", str(stored["prompts_per_step"])
        yield "Learning rate", f"{stored['optimizer']['lr']:g}"
        yield "Prompts", "chat messages" if self.prompting["chat"] else "plain text, with no chat template"
        yield "Exported by", f"headway {headway.__version__}"


def _model_name(name: str) -> str:
    """Return a model's name for the card. `final` alone would say nothing, so it keeps its run's name."""
    short = short_name(name)
    return code(f"{Path(name).parent.name}/final" if short == "final" else short)


def _names(data: object) -> list[str]:
    """Return the names in a stored `data` setting: one, or several with weights."""
    return [str(name) for name in data] if isinstance(data, dict | list) else [str(data)]


def _data(data: object) -> str:
    return ", ".join(code(name if name.startswith("hf:") else short_name(name)) for name in _names(data))


def _held_out(evaluation: Mapping[str, Any]) -> str:
    parts = [f"{code(name)} from {_data(data)}" for name, data in evaluation.get("sets", {}).items()]
    if "data" in evaluation:
        parts.append(_data(evaluation["data"]))
    if "share" in evaluation:
        parts.append(f"{100 * evaluation['share']:g}% of the prompts")
    return "; ".join(parts)


def _rewards(stored: Mapping[str, Any]) -> Iterator[str]:
    """Yield each source of reward by name. Their arguments stay out, since they may be private."""
    for reward in stored.get("rewards", []):
        text = code(reward["name"])
        if model := reward.get("model"):
            text += f" (the model {_model_name(model)})"
        yield text if reward["weight"] == 1 else f"{text} × {reward['weight']:g}"
    if judge := stored.get("judge"):
        yield f"the judge {_model_name(judge['model'])}" if judge.get("model") else "a judge"
    if stored.get("agent"):
        yield "an agent"
    if stored.get("gym"):
        yield "a game"
    if stored.get("environment") or stored.get("environments"):
        yield "an environment"
