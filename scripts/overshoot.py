"""Why the midpoint shear generalises badly: its profile overshoots between the points."""

from common import arguments

import reluode
from reluode import datasets, plot

args = arguments(__doc__, "overshoot.png")
x, y = datasets.cloud()
models = {
    "Midpoint knots": reluode.classify(x, y, "shear", knots="midpoint", angle=60),
    "Knots at the previous height": reluode.classify(x, y, "shear", angle=60),
    "Least ∫|w|": reluode.classify_smoothly(x, y, validation=datasets.cloud("validation")),
}
figure, axes = plot.panels(3)
for (name, model), ax in zip(models.items(), axes, strict=True):
    title = f"{name}: {1 - model.accuracy(*datasets.cloud('joint')):.1%} error"
    plot.profile(model, x, y, ax=ax).set_title(title)
    print(title)
plot.save(figure, args.out)
