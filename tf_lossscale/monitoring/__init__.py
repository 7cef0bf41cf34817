"""Following a scaler from outside its graph: summaries, traces and stalls."""
