"""Train a small language model in good health, then with a bug that the loss does not show.

    python examples/demo.py

It downloads nothing, and needs no GPU.
"""

import contextlib
import io
import sys
import time
import warnings
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks.torch import ParamUpdateMonitor

STEPS, BATCH, CONTEXT, WIDTH = 200, 16, 24, 48
TEXT = torch.tensor(list(Path(__file__).with_name("lighthouse.txt").read_bytes()))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
console = Console(highlight=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, num_heads=4, bias=False, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, x):
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        seen = self.norm1(x)
        x = x + self.attn(seen, seen, seen, attn_mask=future, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(256, WIDTH)
        self.embed_positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = self.embed_tokens(tokens) + self.embed_positions(torch.arange(CONTEXT).to(DEVICE))
        return self.head(self.blocks(x))


def train(folder, *, bug, **options):
    """Returns the first and the last loss, and the monitor's last report."""
    torch.manual_seed(0)
    model = LanguageModel().to(DEVICE)
    parts = ("embed", "norm", "attention" if bug else "attn", "mlp", "head")
    chosen = [p for name, p in model.named_parameters() if any(part in name for part in parts)]
    optimizer = torch.optim.AdamW(chosen, lr=3e-3)
    windows, losses = TEXT.unfold(0, CONTEXT + 1, 1), []

    monitor = ParamUpdateMonitor(model, optimizer, every_n_steps=10, log_dir=folder, **options)
    with monitor, SummaryWriter(folder) as writer:
        for step in range(1, STEPS + 1):
            batch = windows[torch.randint(len(windows), (BATCH,))].to(DEVICE)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
            losses.append(loss.item())
            writer.add_scalar("loss", losses[-1], step)
    return losses[0], losses[-1], monitor.report


def heading(title, text):
    console.print(f"\n[bold cyan]{title}[/]\n{text}\n")


def side_by_side(healthy, broken):
    table = Table("values that moved", "healthy", "with the bug", box=None, padding=(0, 2))
    for category in healthy.categories:
        rates = (report.categories[category].value_update_rate for report in (healthy, broken))
        cells = (f"[green]{r:4.0%} {'#' * round(20 * r)}" if r else "[bold red]  0%" for r in rates)
        table.add_row(category, *cells)
    return table


def main():
    torch.set_num_threads(1)  # the model is too small to gain from more
    runs = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))

    heading("1. A healthy run", "A two-block language model learns a short text, byte by byte.")
    first, last, healthy = train(runs / "healthy", bug=False, fail_on="warning")
    console.print(f"\nLoss {first:.2f} -> {last:.2f} in {STEPS} steps, with no error or warning.")

    heading(
        "2. The same run with a bug",
        'The optimizer picks its parameters by name, and asks for "attention".\n'
        'The layers are called "attn". PyTorch does not mind, but the monitor does:',
    )
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the same greeting as above
            train(runs / "stopped", bug=True)
    except ParamUpdateError as error:
        console.print(f"ParamUpdateError: {error}", style="red", markup=False, soft_wrap=True)
    else:
        raise SystemExit("The monitor missed the bug.")

    heading("3. What the loss would have hidden", 'The broken run again, with fail_on="never".')
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore", ParamUpdateWarning)  # the same finding as above
        first, last, broken = train(runs / "broken", bug=True, fail_on="never")
    console.print(f"Loss {first:.2f} -> {last:.2f}, which looks fine. In the last 10 steps:\n")
    console.print(side_by_side(healthy, broken))

    heading("4. See the curves", "Start TensorBoard and open its Parameter updates tab:")
    console.print(f"  {tensorboard()} --logdir {runs}\n", style="bold", soft_wrap=True)


def tensorboard():
    """The command beside this Python, which `make demo` does not put on PATH."""
    command = Path(sys.executable).with_name("tensorboard")
    if not command.exists():
        return "tensorboard"
    return command.relative_to(Path.cwd()) if command.is_relative_to(Path.cwd()) else command


if __name__ == "__main__":
    main()
