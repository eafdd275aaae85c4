"""The program in a model card, which loads the export and prompts it as training did."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headway.store import files


def snippet(folder: Path, name: str, prompting: Mapping[str, Any], *, local_base: str | None, trusted: bool) -> str:
    """Return the program for the export in `folder`, which a reader knows as `name`.

    `local_base` names an adapter's base model if that is not on the hub. `trusted` is trust_remote_code.
    """
    options = ", trust_remote_code=True" if trusted else ""
    imports, model = _loading(folder, options)
    lines = [*imports, "", f"name = {name!r}"]
    if local_base:
        lines.append(f"# adapter_config.json says where the base model, {local_base!r}, must be.")
    lines += [f"tokenizer = AutoTokenizer.from_pretrained(name{options})", f"model = {model}", ""]
    lines += ["prompt = 'Your prompt'", *_tokenizing(prompting)]

    sampling = prompting["sampling"]
    arguments = f"max_new_tokens={sampling['max_new_tokens']}, do_sample=False"
    if sampling.get("stop"):
        arguments += f", stop_strings={sampling['stop']!r}, tokenizer=tokenizer"
    lines += [
        f"output = model.generate(**inputs.to(model.device), {arguments})",
        "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _loading(folder: Path, options: str) -> tuple[list[str], str]:
    """Return the imports, and the expression that loads the model. A multimodal model needs its own class."""
    if adapter := files.read_json(folder / "adapter_config.json"):
        kind = "AutoPeftModel" if adapter.get("auto_mapping") else "AutoPeftModelForCausalLM"
        imports = [f"from peft import {kind}", "from transformers import AutoTokenizer"]
    else:
        config = files.read_json(folder / "config.json") or {}
        kind = "AutoModelForImageTextToText" if config.get("vision_config") else "AutoModelForCausalLM"
        imports = [f"from transformers import {kind}, AutoTokenizer"]
    return imports, f"{kind}.from_pretrained(name{options})"


def _tokenizing(prompting: Mapping[str, Any]) -> list[str]:
    system = prompting.get("system_prompt")
    lines = [f"system = {system!r}"] if system else []
    if not prompting["chat"]:
        text = "system + '\\n\\n' + prompt" if system else "prompt"
        bare = ", add_special_tokens=False" if prompting.get("data_dialect") == "tinyzero" else ""
        return [*lines, f"inputs = tokenizer({text}, return_tensors='pt'{bare})"]
    first = "{'role': 'system', 'content': system}, " if system else ""
    options = {"add_generation_prompt": True, **prompting.get("chat_template_args", {})}
    return [
        *lines,
        f"messages = [{first}{{'role': 'user', 'content': prompt}}]",
        f"options = {options!r}",
        "inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors='pt', **options)",
    ]
