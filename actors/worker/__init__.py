"""A rank's side of an engine: it edits, captures and reduces rows during the forward pass, without vLLM.

`tracker` finds the wanted rows in a batch, `hooks` passes tensors to `recorder`, which computes on them, and
`outputs` sends the results to the replica. `CaptureWorker` in actors/vllm/worker.py drives them in each step.
"""
