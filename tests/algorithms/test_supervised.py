"""`sft` beside TRL's SFTTrainer: the same tokens, loss and gradient from the same rows."""

import datasets
import pytest
import torch
import transformers
import trl

from headway.agents.demonstrations import DemonstrationRenderer
from headway.controller import demonstrations
from headway.data.rows import Rows
from headway.data.supervised_rows import Completions
from headway.model_ref import ModelRefs, locate
from kit.local import Local, assert_same_gradient

PAIRS = [("What is 2 + 2?", " 4"), ("Name the colour of the sky:", " It is blue, at noon."), ("a", " the ab c")]
# TRL finds the assistant's tokens in a whole conversation by these tags.
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>{{ '\\n' }}{% endgeneration %}{% else %}{{ m.content }}<|end|>{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def turn(role, text):
    return {"role": role, "content": text}


def exchange(question, answer):
    return [turn("user", question), turn("assistant", answer)]


ROWS = {
    "text": [{"prompt": question, "completion": answer} for question, answer in PAIRS],
    "chat": [
        {"prompt": [*exchange("Hi", "Hello"), turn("user", q)], "completion": [turn("assistant", a)]} for q, a in PAIRS
    ],
    "messages": [{"messages": [turn("system", "Be brief."), *exchange(*pair), *exchange(*PAIRS[0])]} for pair in PAIRS],
}


def of_trl(model, rows, folder):
    args = trl.SFTConfig(
        output_dir=folder, use_cpu=True, bf16=False, report_to="none", assistant_only_loss="messages" in rows[0]
    )
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=args,
        train_dataset=datasets.Dataset.from_list(rows),
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    loss = trainer.compute_loss(trainer.model, dict(batch))
    loss.backward()
    trained = [labels[labels != -100].tolist() for labels in batch["labels"]]
    return trained, loss.item(), {f"policy.{name}": p.grad for name, p in trainer.model.named_parameters()}


@pytest.mark.parametrize("shape", ROWS)
def test_the_tokens_the_loss_and_the_gradient_equal_trls(tiny, tmp_path, shape):
    model = tiny(template=MARKED)
    trained, loss, gradient = of_trl(model, ROWS[shape], tmp_path)

    local = Local(model, algorithm="sft", lora={"rank": 0}, sampling={"temperature": 0.5, "max_new_tokens": 2})
    source = locate(model, "model")
    renderer = DemonstrationRenderer(local.config, ModelRefs(policy=source, tokenizer=source), None, lambda _: [])
    rows = Rows(ROWS[shape], "prompt", completions=Completions("completion", required=True))
    groups = demonstrations.as_groups([renderer.task(rows, index) for index in range(len(rows))], renderer, 0)
    assert [completion.ids[completion.sampled].tolist() for (completion,) in (g.completions for g in groups)] == trained
    for tokens in (9999, 1):  # in one micro-batch, and in one for each row
        metrics, ours = local.limit(micro_batch_tokens=tokens).teach(groups)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        assert_same_gradient(ours, gradient)
