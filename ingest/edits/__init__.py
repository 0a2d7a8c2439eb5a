"""From an edit's text to plain values: `syntax`, then `targets` and `positions`, then `changes`.

Takes text such as `zero:heads=9.6`, a model's anatomy and a draft. Gives `ResolvedEdit`s, which an engine applies.
May import `ingest.plans`, `ingest.prompts`, `ingest.models`, `ingest.options` and the store, but no engine.
"""
