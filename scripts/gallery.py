"""Draw the manual's gallery: python scripts/gallery.py --out docs/gallery."""

import jax
import numpy as np
from common import arguments
from examples import outline, poses, solve
from sklearn.datasets import load_wine

import reluode
from reluode import datasets, plot, systems

args = arguments(__doc__, "gallery")
args.out.mkdir(exist_ok=True)
steps, seven, cloud = 25 if args.quick else 3000, datasets.seven_points(), datasets.cloud()
shear = reluode.classify(*seven, "shear", angle=0)
spirals = datasets.spirals(0, 400, turns=1.5, noise=0.02)
default = reluode.classify(*spirals, **{"method": "shortest"} if args.quick else {})
trained = reluode.train(*spirals, key=0, steps=steps, validation=0.2)
mass = datasets.LAWS["checkerboard"].sample(0, 400 if args.quick else 20_000)
density = reluode.fit_density(mass, refine=not args.quick)

figure, axes = plot.panels(3)
figure.set_figheight(4.6)
axes[0].get_gridspec().set_width_ratios([1, 1.25, 1])
assert reluode.certify(default, *spirals).proved
plot.robustness(default, *spirals, boxes=8, ax=axes[0]).set_title(
    "Classify every point, and prove it"
)
wheelbase, bounds, start, goal = 2.7, ([-1.0, -0.4], [1.0, 0.4]), [[6, 2.5, 0, 0]], [[0, 0, 0, 0]]
parking = solve(args, systems.car(wheelbase), start, goal, horizon=10, bounds=bounds)
plot.trajectories(parking, start, axes=("x", "y"), ax=axes[1])
for state, alpha in poses(parking, start[0], 5):
    outline(axes[1], state[:2], state[2], 1.3 * wheelbase, 1.7, alpha=alpha)
axes[1].set_title("Park a car with little energy")
plot.density(density, mass, ax=axes[2]).set_title("Fit a density by an exact flow")
plot.save(figure, args.out / "front.png")

figure, axes = plot.panels(3)
for action, ax in zip(("shear", "contraction", "expansion"), axes, strict=True):
    plot.basic_actions(action, ax=ax)
plot.save(figure, args.out / "actions.png")

figure, axes = plot.panels(2, 2)
plot.trajectories(shear, *seven, layer=3, ax=axes[0]).set_title("After 4 of 7 shears")
plot.coordinate(shear, *seven, ax=axes[1]).set_title("Each layer lands one more point")
plot.control_over_time(shear, ax=axes[2]).set_title("The control")
plot.profile(shear, *seven, ax=axes[3]).set_title("Its displacement profile")
plot.save(figure, args.out / "shear.png")
plot.animate(shear, *seven, out=args.out / "shear.gif", frames=3 if args.quick else 57)

figure, axes = plot.panels(2)
midpoint = reluode.classify(*cloud, "shear", knots="midpoint", angle=60)
plot.trajectories(midpoint, *cloud, ax=axes[0]).set_title("72 parallel shears, close up")
plot.trajectories(midpoint, *cloud, whole=True, ax=axes[1]).set_title("The same paths, whole")
plot.save(figure, args.out / "paths.png")

figure, axes = plot.panels(4)
plot.snapshots(default, *spirals, ax=axes)
plot.save(figure, args.out / "snapshots.png")
plot.animate(default, *spirals, out=args.out / "spirals.gif", frames=3 if args.quick else 100)

figure, axes = plot.panels(3)
midpoint = reluode.classify(*spirals, "shear", knots="midpoint", angle=60)
plot.regions(midpoint, *spirals, ax=axes[0]).set_title("One shear for each point")
plot.regions(default, *spirals, ax=axes[1]).set_title(f"The default: {default.layers} layers")
plot.regions(trained, *spirals, ax=axes[2]).set_title(
    f"Trained: {trained.layers} layers of width {trained.control.width}"
)
plot.save(figure, args.out / "regions.png")

wine = load_wine(as_frame=True)
model = reluode.classify(wine.data, wine.target)
figure, axes = plot.panels(3)
plot.regions(model, wine.data, wine.target, ax=axes[0])
plot.snapshots(model, wine.data, wine.target, ax=axes[1:])
plot.save(figure, args.out / "views.png")

figure, axes = plot.panels(2)
layer = (np.array([[1, 0.4], [-0.3, 1]]), np.array([0.1, 0.2]))
plot.collapse(layer, ax=axes[0])
plot.collapse(layer, after=True, ax=axes[1])
plot.save(figure, args.out / "collapse.png")

figure, axes = plot.panels(2, 2)
plot.history(trained, ax=axes[0]).set_title("Training on two spirals")
grid = {"learning_rate": [0.001, 0.005, 0.02], "key": range(3)}
plot.sweep_curves(reluode.sweep(*spirals, grid=grid, steps=steps // 4, noise=0), ax=axes[1])
point = np.linspace(0, 1, 5)
for name, factor in (("right", 1), ("1% off", 1.01)):
    check = reluode.check_gradient(lambda v: jax.numpy.exp(v).sum(), point, factor * np.exp(point))
    plot.taylor_slope(check, name=name, ax=axes[2])
points = np.random.default_rng(0).uniform(-1, 1, (50, 2))
families = {"five fields": reluode.five_fields(2), "two fields": reluode.two_fields(2)}
for name, fields in families.items():
    rank = reluode.hormander_rank(fields, points)
    plot.rank_growth(rank, name=name, generators=len(fields), ax=axes[3])
axes[3].set_title("Rank at 50 points")
plot.save(figure, args.out / "curves.png")

figure, axes = plot.panels(2)
plot.density(density, mass, ax=axes[0])
plot.samples(density, mass, ax=axes[1])
plot.save(figure, args.out / "density.png")
plot.animate_density(
    density, mass[:2000], out=args.out / "mass.gif", frames=3 if args.quick else 36
)
