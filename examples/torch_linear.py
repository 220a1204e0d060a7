"""Replaces the `nn.Linear` layers of a PyTorch model with int8 programs, for inference."""

import copy
import timeit

import torch

import qcc


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.out_features, dtype = linear.out_features, str(linear.weight.dtype).split(".")[1]
        codes, w_scale = qcc.quantize_rows(linear.weight)

        def layer(x):
            q, x_scale = qcc.quantize_rows(x)
            y = (q @ codes.T).astype("float32") * w_scale * x_scale[:, None]
            return (y if linear.bias is None else y + linear.bias).astype(dtype)

        self.program = qcc.compile(layer, qcc.Spec(("m", linear.in_features), dtype))

    def forward(self, x):
        y = x.new_empty((*x.shape[:-1], self.out_features))
        self.program(x.reshape(-1, x.shape[-1]), out=y.view(-1, self.out_features))  # no copies
        return y


def replace_linears(module):
    for name, child in module.named_children():
        plain = type(child) is torch.nn.Linear
        setattr(module, name, Int8Linear(child) if plain else replace_linears(child))
    return module


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its idle threads spin, on the cores that qcc's need
    layers = torch.nn.Linear(768, 3072), torch.nn.GELU(), torch.nn.Linear(3072, 768, bias=False)
    for dtype in (torch.float32, torch.bfloat16):
        model, x = torch.nn.Sequential(*layers).to(dtype), torch.randn(4, 32, 768, dtype=dtype)
        quantized = replace_linears(copy.deepcopy(model))
        with torch.no_grad():
            error = float((quantized(x) - model(x)).norm() / model(x).norm())
            seconds = min(timeit.repeat(lambda a=quantized, b=x: a(b), number=1, repeat=10))
        assert error < 0.03
        print(f"{dtype}: error {error:.2%}, {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
