"""The tokens that reach a block of experts, and which of them each expert is calibrated on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantkit.model.activations import PIECE, Activations, Batch
from quantkit.ranks import Ranks

# An expert with fewer tokens than this for each column borrows the rest from all tokens, with this emphasis. Unlike a
# pooled Hessian, borrowed tokens also reach its second projection, whose channels no other expert shares.
LEAST_TOKENS, BORROWED = 2, 0.25


@dataclass(frozen=True)
class Routes:
    """Some tokens of one expert, with a column for each of their properties."""

    tokens: Tensor
    gains: Tensor  # routing weights
    emphasis: Tensor  # what the statistics multiply them by


def worth(routes: list[Routes]) -> Tensor:
    """How many tokens of equal emphasis would tell as much as these."""
    weights = torch.cat([piece.emphasis for piece in routes]).float().square_()
    return weights.sum().square() / weights.square().sum()


class Arrivals:
    """What a block of experts was given, in tables with a row for each token."""

    def __init__(self, batches: list[Batch], store: Activations) -> None:
        self._batches, self._store = batches, store
        self.tables: dict[str, Tensor] = {}

    def add(self, batch: Batch, **rows: Tensor | None) -> None:
        """`x`, `chosen` and `gains` are the block's arguments, and `weights` is each token's importance."""
        for name, tensor in rows.items():
            if tensor is not None and len(self._batches) == 1:
                self.tables[name] = tensor
            elif tensor is not None:
                if name not in self.tables:
                    self.tables[name] = self._store.table(self._batches[-1].span.stop, tensor)
                self.tables[name][batch.span] = tensor

    def pool(self, ranks: Ranks) -> None:
        """Extend the tables to the tokens of all ranks."""
        counts = ranks.gather(len(self.tables["x"]))
        for name, own in () if ranks.alone else self.tables.items():
            self.tables[name] = whole = self._store.table(sum(counts), own)
            for start in range(0, max(counts), PIECE):
                for part, piece in zip(whole.split(counts), ranks.gather(own[start : start + PIECE]), strict=True):
                    part[start : start + PIECE] = piece

    def rows(self, name: str, tokens: Tensor) -> Tensor:
        table = self.tables[name]
        return table.index_select(0, tokens.to(table.device)).to(tokens.device)

    def clear(self) -> None:
        self.tables = {}
        self._store.clear()

    def routes(self, experts: int, weighs_inputs: bool, device: torch.device) -> tuple[list[list[Routes]], list[int]]:
        """Each expert's routes in pieces, and how many tokens were really sent to it."""
        (total, width), chosen = self.tables["x"].shape, self.tables["chosen"].to(device)
        gains = self.tables["gains"].to(device).float()
        # An error in an expert's output reaches the block's in proportion to this.
        reach = torch.ones_like(gains) if weighs_inputs else gains
        tokens, slots = ((chosen < experts) & (gains != 0)).nonzero().unbind(1)  # some models mask routes like this
        chosen, gains, reach = (table[tokens, slots] for table in (chosen, gains, reach))
        own = torch.stack([gains, reach.abs() / reach.abs().mean()], 1)
        counts = torch.bincount(chosen, minlength=experts)

        lacking = (min(total, LEAST_TOKENS * width) - counts).clamp_(min=0)
        borrowers = torch.repeat_interleave(lacking)
        places = torch.arange(len(borrowers), device=device) - (lacking.cumsum(0) - lacking)[borrowers]
        tokens = torch.cat([tokens, (places * total // lacking[borrowers] + borrowers) % total])
        borrowed = own.new_tensor([float(gains.mean().nan_to_num(1.0)), BORROWED]).expand(len(borrowers), -1)
        columns = torch.cat([own, borrowed])
        if "weights" in self.tables:
            columns[:, 1:] *= self.rows("weights", tokens)

        owners, order = torch.cat([chosen, borrowers]).sort(stable=True)
        sizes = torch.bincount(owners, minlength=experts).tolist()
        tables = tokens[order], *columns[order].to(self.tables["x"].dtype).split(1, 1)
        routes = [
            [Routes(*piece) for piece in zip(*(part.split(PIECE) for part in parts), strict=True)]
            for parts in zip(*(table.split(sizes) for table in tables), strict=True)
        ]
        return routes, counts.tolist()
