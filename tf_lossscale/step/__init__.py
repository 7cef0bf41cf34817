"""The pieces of one step: seeds, the replicas' verdict, the update, the skip and protection."""
