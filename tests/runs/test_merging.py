import pytest

from forkwise import UserError
from forkwise.jobs.train import configure
from forkwise.methods.registry import load_config
from forkwise.runs.folder import RunFolder
from forkwise.runs.foreign_names import TRL_NAMES
from forkwise.runs.merging import parse_assignments

METHODS = ["grpo", "dr-grpo", "dapo", "gspo", "hdl", "belief-shift", "bae", "rlcr", "hill", "sft", "bolt", "gist"]
METHODS += ["rloo", "cispo", "sapo"]


@pytest.mark.parametrize("method", METHODS)
def test_a_preset_sets_only_the_algorithm_and_survives_its_own_file(method, tmp_path):
    config, plain = load_config(None, {"method": method, "model": "m", "task": "math"}), load_config(None, {})
    for shared in ("optim", "sampling", "problems_per_step", "memory", "eval"):
        assert getattr(config, shared) == getattr(plain, shared)
    RunFolder(tmp_path).write_config(config)
    assert load_config(tmp_path / "config.toml", {}) == config


def test_flags_override_a_file_and_a_file_overrides_its_preset(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('method = "hdl"\nepochs = 2\n[rollout]\nroots = 4\n[optim]\nlr = 1e-5\n', "utf-8-sig")
    config = load_config(file, parse_assignments(["rollout.continuations=[2, 1]", "optim.lr=2e-5", "steps=3"]))
    assert (config.loss.clip_high, config.rollout.group_size, config.optim.lr) == (0.28, 16, 2e-5)
    assert (config.steps, config.epochs) == (3, None)


@pytest.mark.parametrize(("roots", "continuations"), [(2, [4, 3]), (2, 7), (4, [1, 2])])
def test_hdls_three_layouts_have_16_rollouts(roots, continuations):
    layout = {"roots": roots, "continuations": continuations}
    assert load_config(None, {"method": "hdl", "rollout": layout}).rollout.group_size == 16


def test_another_method_replaces_a_recipes_algorithm_and_keeps_its_job():
    own, other = (load_config("quickstart", {"method": method}) for method in (None, "dr-grpo"))
    assert other.rollout == load_config(None, {"method": "dr-grpo"}).rollout != own.rollout
    assert (other.model, other.optim, other.steps) == (own.model, own.optim, own.steps)


def test_one_key_of_the_hinters_loss_leaves_the_others():
    loss = load_config(None, {"method": "hill", "hints.loss.kl": 0.1}).hints.loss
    assert (loss.kl, loss.clip_high, loss.dual_clip) == (0.1, 0.28, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "hld"}, "Did you mean 'hdl'"),
        ({"sampling.temprature": 1}, "sampling: unknown key 'temprature'. Did you mean 'temperature'"),
        ({"task": "maths"}, "Did you mean 'math'"),
        ({"method": "hdl", "rollout.signal": "entropi"}, "Did you mean 'entropy'"),
        ({"method": "hdl", "rollout.group_size": 8}, "either group_size or a fork layout"),
        ({"steps": 1, "epochs": 1}, "either steps or epochs"),
        ({"optim.lr": -1}, "optim.lr: Input should be greater than 0, not -1"),
        ({"optim.mini_batches": 9}, "each takes whole groups"),
        ({"optim.warmup_steps": 2, "optim.warmup_ratio": 0.1}, "either warmup_steps or warmup_ratio"),
        ({"optim.warmup_ratio": 10}, "optim.warmup_ratio: Input should be less than or equal to 1"),
        ({"optim.passes": 0}, "optim.passes: Input should be greater than 0"),
        ({"sampling.min_p": 1.5}, "sampling.min_p: Input should be less than or equal to 1"),
        ({"format": 99}, "Upgrade"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(None, settings)


@pytest.mark.parametrize(
    ("given", "ours"),
    [("learning_rate", "optim.lr"), ("num_generations", "rollout.group_size"), ("optim.learning_rate", "optim.lr")],
)
def test_one_of_trls_names_points_to_ours(given, ours):
    with pytest.raises(UserError, match=f"TRL's name. Here, set {ours}"):
        load_config(None, {given: 1})


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ({"actor_rollout_ref.actor.optim.lr": 1e-6}, "optim.lr"),
        ({"actor_rollout_ref": {"rollout": {"free_cache_engine": True, "n": 8}}}, "rollout.group_size"),
        ({"data.train_batch_size": 8}, "problems_per_step"),
        ({"trainer.total_epochs": 1}, "epochs"),
        ({"custom_reward_function.path": "score.py"}, "reward.functions"),
    ],
)
def test_one_of_verls_keys_points_to_ours(given, ours):
    with pytest.raises(UserError, match=f"verl's name. Here, set {ours}"):
        load_config(None, given)


@pytest.mark.parametrize(("given", "meant"), [("optim.beta", "betas"), ("offline.temperature", "temperatures")])
def test_a_near_miss_inside_a_table_is_not_taken_for_trls_name(given, meant):
    with pytest.raises(UserError, match=f"Did you mean '{meant}'"):
        load_config(None, {given: 1})


@pytest.mark.parametrize("ours", sorted(set(TRL_NAMES.values()) - {"task.functions"}))
def test_each_of_trls_names_points_to_a_real_setting(ours):
    with pytest.raises(UserError, match=r"^(?!.*unknown key)"):  # The key is known, and only the value is refused.
        load_config(None, {"method": "sapo" if "tau" in ours else "grpo", "model": "any", ours: object()})


def test_a_runs_revision_is_not_carried_to_another_model(tmp_path):
    load_args = {"revision": "3f2a9c1e" * 5, "attn_implementation": "eager"}
    RunFolder(tmp_path).write_config(load_config(None, {"model": "owner/first", "model.load_args": load_args}))

    def loaded_with(flags):
        return load_config(tmp_path / "config.toml", flags).model.load_args

    assert loaded_with({}) == loaded_with({"model": "owner/first"}) == load_args
    assert loaded_with({"model": "owner/second"}) == {"attn_implementation": "eager"}
    assert loaded_with({"model": "owner/second", "model.load_args.revision": "v2"})["revision"] == "v2"


def test_an_adapter_has_a_higher_default_rate_and_a_given_or_stored_rate_stays(tmp_path):
    def rate(flags, base=None):
        return load_config(None, flags, base).with_default_rates().optim.lr

    (tmp_path / "config.toml").touch()
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "adapter_config.json").touch()
    lora = {"model": "m", "model.lora": True}
    assert rate(lora) == rate(lora | {"optim.passes": 2}) == 1e-5
    assert rate({"model": tmp_path}) == rate({"model": tmp_path / "model"}) == 1e-5
    RunFolder(tmp_path).write_config(load_config(None, lora | {"optim.lr": 1e-6}))
    assert rate({"model": "m"}) == rate({}, RunFolder(tmp_path).stored_config()) == 1e-6


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({}, (1e-6, 1e-6)),
        ({"model.lora": True}, (1e-5, 1e-5)),
        ({"model.lora": True, "hints.optim.passes": 2}, (1e-5, 1e-5)),
        ({"model.lora": True, "hints.model": "owner/whole"}, (1e-5, 1e-6)),
        ({"hints.lora": True}, (1e-6, 1e-5)),
        ({"model": "owner/adapter"}, (1e-5, 1e-5)),
        ({"hints.model": "owner/adapter"}, (1e-6, 1e-5)),
        ({"hints.lora": True, "optim.lr": 1e-6}, (1e-6, 1e-6)),
        ({"model.lora": True, "hints.optim.lr": 1e-6}, (1e-5, 1e-6)),
    ],
)
def test_each_trained_model_has_its_own_default_rate_and_resumes_with_it(flags, rates, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--owner--adapter", "1" * 40
    for file in ("refs/main", f"snapshots/{commit}/adapter_config.json"):
        (repository / file).parent.mkdir(parents=True)
        (repository / file).write_text(commit)
    folder, flags = RunFolder(tmp_path / "run"), {"method": "hill", "model": "owner/whole"} | flags
    folder.write_config(first := configure(None, flags, folder, resume=False))
    (folder.path / "checkpoints/step-000001").mkdir(parents=True)
    for config in (first, configure(None, flags, folder, resume=True)):
        assert (config.optim.lr, (config.hints.optim or config.optim).lr) == rates
