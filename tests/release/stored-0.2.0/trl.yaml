model_name_or_path: base
dataset_name: train.jsonl
reward_funcs: [accuracy_reward]
num_generations: 4
