"""What the user of a tool that only yields tensors goes on to write."""

import numpy as np
import torch


def fit_probes(layers, labels):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    accuracies = [cross_val_score(probe, rows.numpy(), labels, cv=5).mean() for rows in layers]
    return accuracies, [probe.fit(rows.numpy(), labels) for rows in layers]


def summarise(rows, ids, topics, tokenizer):
    scores = torch.cat(rows) @ torch.from_numpy(np.load("direction.npy"))
    top = tokenizer.batch_decode(torch.cat(ids)[scores.topk(20).indices, None])
    members = topics.groupby(topics).indices
    return top, {topic: torch.cat([rows[i] for i in own]).mean(0) for topic, own in members.items()}
