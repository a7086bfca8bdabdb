"""Trains a little, then does all that scripts do only now and then, and prints the results."""

import copy
import io
import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def show(name, value):
    print(f"result {name} {float(value):.4f}")


def images():
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3)
    model, batch = nn.Sequential(*layers), torch.randn(4, 3, 10, 10)
    layers[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(8):
        layers[0].requires_grad_(step > 4)
        (out := model(batch)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    show("output", out.view(4, -1)[:, 5].sum())
    show("weights", nn.utils.parameters_to_vector(model.parameters())[7])
    show("part", layers[0](batch).view(4, -1)[:, 9].sum())
    hook = layers[1].register_forward_hook(lambda _, __, x: show("hook", x.view(-1)[11]))
    loss = model(batch).square().mean()
    hook.remove()
    loss.backward(retain_graph=True)
    loss.backward()
    real = batch.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(real).sum(), real, create_graph=True)
    slope.square().mean().backward()
    show("penalty", layers[0].weight.grad.view(-1)[3])
    slopes = torch.vmap(torch.func.grad(lambda image: model(image[None]).sum()))(batch)
    show("for_each_example", slopes.reshape(-1)[150])
    torch.save(model, io.BytesIO())
    show("copy", copy.deepcopy(model)(batch).view(-1)[2])


def language():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(64, (2, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(6):
        out = model(ids, labels=ids)
        if step == 5:
            out.loss.backward(retain_graph=True)
        out.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    show("logits", F.log_softmax(out.logits, -1)[0, 3, 5])
    vectors = torch.randn(1, 8, 16)
    slope = torch.func.grad(lambda x: model(inputs_embeds=x, use_cache=False).logits[0, 3, 5])
    show("slope", slope(vectors)[0, 2, 1])
    model.eval()
    cache = model(ids).past_key_values
    show("cached", model(ids[:, :1], past_key_values=cache).logits[0, 0, 1])
    show("generated", model.generate(ids, max_new_tokens=4, do_sample=False).sum())
    model.resize_token_embeddings(70, mean_resizing=False)
    show("resized", model(ids).logits.shape[-1])


globals()[sys.argv[1]]()
