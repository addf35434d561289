"""Four greenlets, each with a model, switch inside a module or inside an autograd.Function."""

import sys

import gevent
import torch


class Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        gevent.sleep(0.001)
        return value * 2


class Model(torch.nn.Linear):
    def forward(self, value):
        value = super().forward(value)
        if sys.argv[1] == "module":
            gevent.sleep(0.001)
        else:
            value = Fetch.apply(value)
        return value.relu()


def serve(model):
    return sum(model(torch.ones(8)).sum().item() for _ in range(50))


torch.manual_seed(0)
servers = [gevent.spawn(serve, Model(8, 8)) for _ in range(4)]
gevent.joinall(servers, raise_error=True)
kept = torch.ones(1 << 20)  # KEEPS
print(sum(server.value for server in servers))
