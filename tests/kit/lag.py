"""What must hold of any run with `max_lag`."""

import torch
import transformers

from headway.store.journal import Journal


def batches_of(project):
    journal = Journal(project.out)
    return [journal.replay(step) for step in journal.steps()]


def assert_each_prompt_once_and_in_time(project, max_lag):
    batches = batches_of(project)
    steps = list(range(1, project.settings["steps"] + 1))
    assert [batch.metadata.step for batch in batches] == [line["step"] for line in project.metrics if line["step"]]
    assert [batch.metadata.step for batch in batches] == steps
    places = sorted(group.task.place for batch in batches for group in batch.groups)
    assert places == list(range(1, len(places) + 1))
    for batch in batches:
        assert sum(group.used for group in batch.groups) == project.settings["prompts_per_step"]
        versions = {span.version for group in batch.groups for each in group.completions for span in each.versions}
        assert batch.metadata.step - 1 - max_lag <= min(versions) <= max(versions) < batch.metadata.step
    assert not list(project.out.glob("episodes/pending/*"))


def of_several_versions(project):
    """Return each reply that was sampled by more than one version of the weights, with its task."""
    groups = [group for batch in batches_of(project) for group in batch.groups]
    return [(group.task, each) for group in groups for each in group.completions if len(each.versions) > 1]


@torch.no_grad()
def gaps_to_each_version(project, task, completion):
    """Return, for each span, the largest gap between its log-probs and those of each version that the reply has."""
    ids = torch.tensor([[*task.prompt_ids, *completion.ids]])
    gaps = {}
    for _, version in completion.versions:
        folder = project.folder / f"v{version}" if version else project.settings["model"]
        if version:
            project.here("export", "run", folder, "--checkpoint", version)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-len(completion.ids) :, 0]
        gaps[version] = (logprobs - torch.tensor(completion.logprobs)).abs()
    ends = [*(span.start for span in completion.versions[1:]), None]
    return {
        own: {version: float(gap[start:end].max()) for version, gap in gaps.items()}
        for (start, own), end in zip(completion.versions, ends, strict=True)
    }


def assert_tokens_know_their_version(project, tolerance=1e-3):
    """The run must have kept a checkpoint of every step."""
    replies = of_several_versions(project)
    assert replies, "no reply was in flight when the weights changed"
    for own, gaps in gaps_to_each_version(project, *replies[len(replies) // 2]).items():
        assert gaps.pop(own) < tolerance < min(gaps.values())
