"""Running the engine. A member is one training run, and the members of a group share a program.

`run` takes these steps in order. `train` passes it one member, and `sweep` a grid of them.

1. `members` prepares the members and sorts them into groups.
2. `execution` deals them out to cores and devices, and saves a `checkpoint` as it goes. It calls
   the programs in `batches`, whose steps the GPU kernel in `fused_training` may take.
3. `trained` keeps each group's arrays, and makes a member's model from them.
"""
