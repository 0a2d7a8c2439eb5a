"""Three whole jobs, as a user of each tool would write them. Each reads a CSV file and returns its answers and rows.

probes: labelled statements behind an instruction -> a 5-fold logistic probe on the last token of blocks 0 to 4
topics: ragged paragraphs -> the top 20 tokens of block 3 for a direction, and each topic's centroid
heads:  zero each head in turn -> the mean difference between two logits

Rows are returned as a function, which is called after the clock has stopped.
"""

MODEL, LAYERS, LAYER, WIDTH = "EleutherAI/pythia-70m", range(5), 3, 512
HEAD_SIZE, HEADS = 64, [(layer, head) for layer in range(6) for head in range(8)]
ANSWER, FOIL = " true", " false"
