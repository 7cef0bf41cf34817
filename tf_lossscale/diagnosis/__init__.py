"""One instrumented step, its findings, and their text and picture.

`program` traces the step. `interpreter` runs that graph op by op on copies of the variables:
once beside a float32 twin (`twin`), and a few times alone at other scales (`scales`).
"""
