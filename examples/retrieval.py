"""Answers a question from a folder of text files, with three models on one Redis.

    lmworker worker --queue embed --model sentence-transformers/all-MiniLM-L6-v2 &
    lmworker worker --queue rerank --model cross-encoder/ms-marco-MiniLM-L6-v2 &
    lmworker worker &
    python examples/retrieval.py docs "What happens to a job when its worker is killed?"

A real backend would keep the vectors in a database, and index the folder only once.
"""

import sys
import textwrap
from pathlib import Path

from lmworker import Client

PASSAGE_CHARACTERS = 600
CANDIDATES = 20
SHOWN_TO_THE_MODEL = 3


def passages_in(folder):
    """Each paragraph of each file, with the file's name. A long paragraph becomes several."""
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".md", ".txt"):
            for paragraph in path.read_text("utf-8-sig", errors="replace").split("\n\n"):
                for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS):
                    yield str(path.relative_to(folder)), passage


def similarity(one, other):
    """The cosine, as both vectors have length 1."""
    return sum(a * b for a, b in zip(one, other, strict=True))


def main(folder, question):
    found = list(passages_in(Path(folder)))
    if not found:
        sys.exit(f"{folder} has no .md or .txt files")
    names, passages = zip(*found, strict=True)

    with Client(queue="embed") as embedder:
        index = embedder.embed(input=list(passages), truncate=True, normalize=True).embeddings
        [wanted] = embedder.embed(input=question, normalize=True).embeddings
    nearest = sorted(range(len(index)), key=lambda at: -similarity(index[at], wanted))[:CANDIDATES]

    with Client(queue="rerank") as reranker:
        documents = [passages[at] for at in nearest]
        ranked = reranker.rerank(query=question, documents=documents, top_n=SHOWN_TO_THE_MODEL)
    best = [nearest[each.index] for each in ranked.results]

    context = "\n\n".join(passages[at] for at in best)
    prompt = f"{context}\n\nFrom the text above, answer briefly: {question}"
    with Client() as chat:
        job = chat.generate(messages=[{"role": "user", "content": prompt}], temperature=0)
        for text in job.stream():
            print(text, end="", flush=True)
    print("\n\nSources:", ", ".join(dict.fromkeys(names[at] for at in best)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
