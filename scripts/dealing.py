"""An animation of the explicit control: the points are dealt onto a stack, and off it again."""

import numpy as np
from common import arguments
from matplotlib.animation import FuncAnimation

import reluode
from reluode import plot

args = arguments(__doc__, "dealing.gif")
n, steps = (2, 1) if args.quick else (8, 5)
sources, targets = np.random.default_rng(3).uniform(-1, 1, (2, n, 2))
result = reluode.steer(reluode.five_fields(2), sources, targets, method="explicit")
print(result)
control = result.control
states = np.asarray(reluode.flow(control, sources, trajectory=True))

# Within a move the points fly far out. They are shown only when V₁, V₅ and the slants have been
# undone, which leaves V₂ at time 0 before the turn in the middle, and at time 1 after it.
times = np.asarray(control.u * control.durations[:, None])
v1, v2, _, _, v5 = np.vstack([np.zeros(5), times.cumsum(0)]).T
stops = np.flatnonzero(np.abs(v1) + np.abs(v5) + np.minimum(np.abs(v2), np.abs(v2 - 1)) < 1e-9)
layers = np.append(np.linspace(stops[:-1], stops[1:], steps, endpoint=False).T, stops[-1])
path = np.apply_along_axis(lambda v: np.interp(layers, stops, v), 0, states[stops])

figure, (ax,) = plot.panels()
figure.set_size_inches(8, 4.4)
plot.style.axes(ax, "p", "q").update_datalim(path.reshape(-1, 2))
colours = [plot.style.colour(k) for k in range(n)]
ax.scatter(*targets.T, c=colours, marker="x", s=25)
marks = {"point": plot.style.symbol("o"), "its target": plot.style.symbol("x")}
plot.style.legend(
    ax, marks, ["The points glide from the end of one move to the next. The true paths go far out."]
)
dots = ax.scatter(*sources.T, c=colours, s=30, edgecolors="white", zorder=3)


def draw(frame: int) -> None:
    dots.set_offsets(path[frame])
    turned = v2[stops[frame // steps]] > 0.5
    stage = "From the stack to the targets" if turned else "From the sources to the stack"
    ax.set_title(f"{stage}: layer {layers[frame]:.0f} of {control.layers}")


pause = [0] * 2 * steps + list(range(len(path))) + [len(path) - 1] * 4 * steps
FuncAnimation(figure, draw, pause).save(args.out, "pillow", fps=14, dpi=80)
