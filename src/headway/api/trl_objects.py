"""Take the objects that a TRL script has at hand, or say what to give instead.

They are recognised by the names of their classes, so that nothing here imports torch, transformers or peft.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from headway.config.tables import ALL_LINEAR
from headway.errors import InputError
from headway.runtime.supervision.callbacks import Callback

_TRAINER_KEYWORDS = {
    "peft_config": "lora",
    "processing_class": "tokenizer",
    "train_dataset": "data",
    "eval_dataset": "eval.data",
}
_LORA_NAMES = {"r": "rank", "lora_alpha": "alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}
_LORA_LISTS = ("target_modules", "target_parameters", "modules_to_save")
# These say where a LoraConfig came from, or are worked out from the model.
_LORA_BOOKKEEPING = (
    "task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "fan_in_fan_out", "runtime_config",
)  # fmt: skip
_LORA_HINTS = {
    "layers_to_transform": "train_layers adapts only the top layers",
    "exclude_modules": "target_modules can list the layers to adapt",
}


def as_settings(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the keywords with a LoraConfig as a `lora` table, and the warnings about it. Raises InputError."""
    for name, setting in _TRAINER_KEYWORDS.items():
        if name in keywords:
            raise InputError(f'There is no setting "{name}". Did you mean "{setting}"?')
    if _is_a(keywords.get("args"), "TrainingArguments"):
        raise InputError(
            f"args is a {type(keywords['args']).__name__}, whose defaults and batch sizes mean other things here. Give "
            'its values as keywords, as in steps=100, group_size=8, optimizer={"lr": 1e-5}; docs/from-trl.md has each.'
        )
    for name, value in _places_for_models(keywords):
        _refuse_loaded(name, value)
    if _is_a(keywords.get("lora"), "PeftConfig"):
        table, warnings = _lora_table(keywords["lora"])
        return {**keywords, "lora": table}, warnings
    return dict(keywords), []


def named_callbacks(given: Any) -> dict[str, Callback]:
    """Return the callbacks under the names that messages use. Raises InputError for one that cannot be called."""
    if given is None:
        return {}
    named: dict[str, Callback] = {}
    for number, callback in enumerate(given if isinstance(given, list | tuple) else [given], 1):
        inner = callback.func if isinstance(callback, functools.partial) else callback
        name = str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
        if problem := _why_no_callback(callback):
            raise InputError(
                f"callbacks: {name} {problem}. Give a Python function f(metrics), which gets each step's metrics "
                'and may return "stop"; for early stopping, set early_stop.'
            )
        while name in named:
            name = f"{name}_{number}"
        named[name] = callback
    return named


def _why_no_callback(callback: Any) -> str | None:
    if _is_a(callback, "TrainerCallback"):
        return "is a TrainerCallback, and there is no Trainer to call it"
    if isinstance(callback, type):
        return "is a class"
    if not callable(callback):
        return "cannot be called"
    if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
        return "is a generator, whose body a call does not run"
    try:
        inspect.signature(callback).bind({})
    except TypeError:
        return "cannot be called with one argument"
    except ValueError:  # a built-in may have no signature
        pass
    return None


def _is_a(value: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def _places_for_models(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value, with its setting's name, that a user may take to be a model or a tokenizer."""
    if isinstance(value, Mapping | BaseModel):
        for key, inner in dict(value).items():
            if key in ("model", "tokenizer", "critic", "teacher", "rewards", "use"):
                yield from _places_for_models(inner, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _places_for_models(inner, name)
    else:
        yield name, value


def _refuse_loaded(name: str, value: object) -> None:
    """Refuse a model or tokenizer object. It may have been changed in memory, so its name cannot stand in for it."""
    kinds = ("PreTrainedModel", "PeftModel", "PreTrainedTokenizerBase", "ProcessorMixin")
    if not _is_a(value, *kinds):
        return
    if name.startswith("rewards") and not type(value).__module__.startswith(("transformers.", "peft.")):
        return  # the user's own subclass, which may well be a reward function
    is_tokenizer = name.endswith("tokenizer")
    fix = 'Call its save_pretrained("folder")' + ("" if is_tokenizer else " and its tokenizer's")
    fix += ', and give "folder"'
    source = getattr(value, "name_or_path", "")
    if source and not _is_a(value, "PeftModel"):  # whose name is that of its base model
        fix += f'; or, if you have not changed it, give "{source}"'
    raise InputError(f"{name} is a {type(value).__name__} in memory, but other processes have to load it. {fix}.")


def _lora_table(config: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the `lora` table that makes the same adapter as a LoraConfig, and warnings of where it cannot."""
    if config.peft_type != "LORA":
        raise InputError(f"lora is a {type(config).__name__}, but headway trains only LoRA. Give a LoraConfig.")
    if config.task_type not in (None, "CAUSAL_LM"):
        raise InputError('lora: headway trains causal language models. Give the LoraConfig task_type="CAUSAL_LM".')
    _refuse_other_options(config)
    modules = config.target_modules or []
    if isinstance(modules, str) and modules != ALL_LINEAR:
        raise InputError(
            f'lora: target_modules="{modules}" is a regular expression, which headway does not take. '
            f'Give a list of names, or "{ALL_LINEAR}".'
        )
    table = {ours: getattr(config, theirs) for theirs, ours in _LORA_NAMES.items()}
    table["targets"] = [modules] if isinstance(modules, str) else sorted(modules)  # a set, whose order would vary
    table["targets"] += config.target_parameters or []
    table["modules_to_save"] = list(config.modules_to_save or [])

    warnings = []
    if config.lora_dropout:
        warnings.append("The LoraConfig's lora_dropout has no effect, because headway trains with dropout off.")
    if not table["targets"]:
        warnings.append(
            "The LoraConfig has no target_modules, so all linear layers are adapted. PEFT would choose a few, "
            'such as ["q_proj", "v_proj"].'
        )
    return table, warnings


def _refuse_other_options(config: Any) -> None:
    """Refuse every option that is set and has no equivalent, those of later versions of peft included."""
    known = {*_LORA_NAMES, *_LORA_LISTS, *_LORA_BOOKKEEPING, "lora_dropout"}
    defaults = type(config)()
    others = [field.name for field in dataclasses.fields(config) if field.name not in known]
    if changed := [name for name in others if getattr(config, name) != getattr(defaults, name)]:
        hints = "".join(f"; {hint}" for name, hint in _LORA_HINTS.items() if name in changed)
        raise InputError(f"lora: headway has no equivalent of the LoraConfig's {', '.join(changed)}. Remove it{hints}.")
