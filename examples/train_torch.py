"""Trains a Hugging Face model from a searched plan: torchrun --nproc-per-node 2 examples/train_torch.py

The losses are the same on any number of processes, and under plain `python`.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import spmd

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=96, num_key_value_heads=2, **sizes))
batches = [(torch.randint(96, (8, 1)) + torch.arange(32)) % 96 for _ in range(20)]  # it learns to count
forward, weights = spmd.from_torch(model, (), {"input_ids": batches[0], "labels": batches[0]})


def step(weights, moments, tokens):
    """Gradient descent with momentum, on the whole batch."""
    loss, grads = spmd.value_and_grad(lambda w: forward(w, input_ids=tokens, labels=tokens).loss)(weights)
    moments = {name: 0.9 * moments[name] + grads[name] for name in weights}
    return loss, {name: weights[name] - 0.1 * moments[name] for name in weights}, moments


if __name__ == "__main__":
    moments = {name: 0 * weight for name, weight in weights.items()}
    state = {name: spmd.TensorSpec(weight.shape) for name, weight in weights.items()}  # layouts left open
    tokens = spmd.TensorSpec(batches[0].shape, dtype="int64")
    mesh = spmd.ProcessMesh.of(dp=2, tp=2)
    hardware = spmd.Hardware(flops=1e9, bandwidth=1e9)  # or the file that `spmd calibrate` writes
    plan = spmd.search(step, state, state, tokens, mesh=mesh, hardware=hardware, donate={0: 1, 1: 2})
    spmd.show(plan)
    with spmd.backend("torch", device="cuda" if torch.cuda.is_available() else "cpu"):
        for number, batch in enumerate(batches):
            loss, weights, moments = plan.run(weights, moments, batch)
            line = f"step {number}: loss {float(loss):.6f}"  # every process takes part in reading it
            if spmd.process_index() == 0:
                print(line)
