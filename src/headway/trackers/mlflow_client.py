"""Log to MLflow: to the server or database in MLFLOW_TRACKING_URI, or else to a database in the run folder."""

from __future__ import annotations

import os
import posixpath
import re
import time
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from headway.config.settings import flatten
from headway.config.trackers import Tracker
from headway.trackers.interface import Opening, Samples, as_markdown

_ID_TAG = "headway.id"
_STEP = "step"  # a metric that is sent with every step, so that MLflow itself says how far it has got
_LONGEST_NAME = 250


def tracking_uri(tracker: Tracker) -> str | None:
    """Return the user's tracking URI, or None if the run is to be kept in its own folder."""
    return None if tracker.offline else os.environ.get("MLFLOW_TRACKING_URI") or None


def credentials(tracker: Tracker) -> list[str]:
    """Return the password or token in the tracking URI, as it is written there and as it is meant."""
    found = re.search(r"://(?:[^/:@]*:)?(.*)@", tracking_uri(tracker) or "")
    return [found[1], unquote(found[1])] if found else []


def legal_name(name: str) -> str:
    """Return a name that MLflow accepts: `pass@8` becomes `pass_at_8`.

    A name that has to change in any other way gets a checksum, so that no two metrics share a curve.
    """
    name = name.replace("@", "_at_")
    legal = re.sub(r"[^\w/. :-]", "_", name)
    if posixpath.normpath(legal) != legal or legal.startswith((".", "/")):  # MLflow reads a name as a path
        legal = re.sub("[/.]", "_", legal)
    if legal == name and len(name) <= _LONGEST_NAME:
        return name
    checksum = f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    return legal[: _LONGEST_NAME - len(checksum)] + checksum


class MLflow:
    """Logs to MLflow, with the settings as parameters and sample completions as artifacts.

    MLflow keeps every value that it is sent and can delete none. So a step that it has is never sent again.
    """

    def __init__(self, opening: Opening) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        from mlflow import MlflowClient, entities

        self._entities = entities
        uri = tracking_uri(opening.tracker)
        self._artifacts = None if uri else opening.folder / "artifacts"
        self._client = MlflowClient(uri or f"sqlite:///{opening.folder / 'mlflow.db'}")
        run = self._find_or_create_run(opening)
        self._run_id: str = run.info.run_id
        self._last_step = int(run.data.metrics.get(_STEP, -1))
        self._client.update_run(self._run_id, status="RUNNING", name=opening.name)
        self._log_settings(opening.settings, run.data)

    def last_step(self) -> int | None:
        return self._last_step

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        if step <= self._last_step:
            return
        milliseconds = int(1000 * time.time())
        named = {**numbers, _STEP: step}
        metrics = [self._entities.Metric(legal_name(name), float(x), milliseconds, step) for name, x in named.items()]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)
        self._last_step = step
        if samples:
            self._log_text(as_markdown(samples), f"samples/step-{step:06}.md")

    def finish(self) -> None:
        self._client.set_terminated(self._run_id)

    def _find_or_create_run(self, opening: Opening) -> Any:
        """MLflow chooses a run's id itself, so a resume finds its run by a tag."""
        client = self._client
        project = opening.tracker.project
        if experiment := client.get_experiment_by_name(project):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(project, self._artifacts.as_uri() if self._artifacts else None)
        earlier = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{opening.id}'")
        if earlier:
            return earlier[0]
        return client.create_run(experiment_id, tags={_ID_TAG: opening.id}, run_name=opening.name)

    def _log_settings(self, settings: Mapping[str, Any], logged: Any) -> None:
        """Log the settings as parameters. Those cannot change, so one that a resume has changed becomes a tag."""
        params = []
        tags = []
        for setting, value in flatten(settings).items():
            name = legal_name(setting)
            tag = legal_name(f"resumed.{setting}")
            text = str(value)[:6000]  # MLflow's limit
            if name not in logged.params:
                params.append(self._entities.Param(name, text))
            elif logged.tags.get(tag, logged.params[name]) != text:
                tags.append(self._entities.RunTag(tag, text))
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)

    def _log_text(self, text: str, name: str) -> None:
        if self._artifacts is None:
            self._client.log_text(self._run_id, text, name)
            return
        # MLflow would write to where the run folder was at first, even after it has been moved.
        path = self._artifacts / self._run_id / "artifacts" / name
        for folder in reversed(path.parents[:4]):
            folder.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
