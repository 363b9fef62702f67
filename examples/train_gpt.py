"""Train a small GPT on Python's language reference, stop halfway, and resume from a checkpoint.

The text is read from a JSON Lines file, and is tokenised and packed while the model trains.
"""

import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import feedline
from feedline.datasets import JsonLinesDataset, MappedDataset, PackedDataset

EOS, SEQ_LEN, WIDTH, HEADS = 256, 128, 64, 4


def write_corpus(folder):
    """Each paragraph of the reference, which comes with Python, is a document."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    lines = (json.dumps({"text": " ".join(text.split())}) + "\n" for text in paragraphs)
    (folder / "corpus.jsonl").write_text("".join(lines))


def tokenise(lines):
    """Each byte is a token. A real tokenizer's batched call would go here."""
    return [list(line["text"].encode()) for line in lines]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(EOS + 1, WIDTH), nn.Embedding(SEQ_LEN, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EOS + 1))

    def forward(self, input_ids, position_ids, labels):
        # A token sees the earlier tokens of its own document, and no others.
        document = (position_ids == 0).cumsum(1)
        is_visible = (document[:, :, None] == document[:, None, :]).tril()
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        logits = self.head(self.layers(hidden, ~is_visible.repeat_interleave(HEADS, 0)))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def train(folder, stop_at):
    """Train up to this step, from the folder's checkpoint if it has one. Returns the last loss."""
    documents = MappedDataset(JsonLinesDataset(folder / "corpus.jsonl"), tokenise, batched=True)
    rows = PackedDataset(documents, SEQ_LEN, eos=EOS)
    loader = feedline.DataLoader(rows, 16, shuffle=True, seed=0, framework="torch")

    torch.manual_seed(0)
    model, step = GPT(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if (path := folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        print(f"Resuming after step {(step := checkpoint['step'])}")

    while step < stop_at:
        for batch in loader:
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (step := step + 1) == 1 or step % 50 == 0:
                print(f"Step {step}: loss {loss.item():.3f}")
            if step == stop_at:
                break
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, path)
    print(f"Stopped after step {step}")
    return loss.item()


def main():
    torch.set_num_threads(1)  # A model this small only loses time to threads.
    with tempfile.TemporaryDirectory() as name:
        write_corpus(folder := Path(name))
        train(folder, stop_at=150)
        train(folder, stop_at=300)


if __name__ == "__main__":
    main()
