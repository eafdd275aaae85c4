"""Draw a run's curves for the manual: `python docs/draw_curve.py RUN OUT.png METRIC...`. Needs matplotlib."""

import sys

from matplotlib import pyplot

import headway

lines, names = headway.open_run(sys.argv[1]).metrics(), sys.argv[3:]
figure, (panels,) = pyplot.subplots(1, len(names), figsize=(3.2 * len(names) + 1, 2.6), squeeze=False, layout="tight")
for panel, name in zip(panels, names, strict=True):
    for key, style, label in ((name, "-", "sampled"), (f"eval_{name}", "o-", "held out, greedy")):
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            panel.plot(*zip(*points, strict=True), style, label=label)
    panel.set(title=name, xlabel="step")
    panel.spines[["top", "right"]].set_visible(False)
panels[0].legend(frameon=False)
figure.savefig(sys.argv[2], dpi=90, metadata={"Software": None})
