"""GIST beside training on all candidates and on random ones, from one pool of two-digit sums."""

from common import MODEL, OUT, evaluations, row, steps, train, with_error

import forkwise

JOB = {"model": MODEL, "task": {"kind": "arithmetic", "train_size": 128}, "sampling": {"max_tokens": 48}}
TRAINING = {"epochs": 3, "problems_per_step": 4, "optim": {"lr": 3e-5}, "eval": {"every": 0}}
RULES = {"gist": ("gist", "gist"), "all": ("all", "all"), "random": ("random", "all")}

print(forkwise.select(**JOB, out=OUT / "pool").funnel)
row("responses", "supervised tokens", "steps", "accuracy before", "accuracy after")
for name, (responses, tokens) in RULES.items():
    offline = {"pool": str(OUT / "pool"), "responses": responses, "tokens": tokens}
    run = train(name, **JOB, **TRAINING, method="gist", offline=offline)
    accuracies = (with_error(line, "accuracy") for line in evaluations(run))
    row(name, sum(line["tokens_trained"] for line in steps(run)), len(steps(run)), *accuracies)
