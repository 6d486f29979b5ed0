"""The work of signatures that are in no trace, which is where a store takes it from.

Those are of what-ifs, drafts and LoRA. Without its work, a measurement cannot stand for others.
"""

from profiling.costs import lora, weight_formats
from profiling.costs.formats import Subject, Work


def with_work(subject: Subject) -> Subject:
    signature, dims = subject.signature, subject.signature.dims
    if subject.work != Work():
        return subject
    if signature.op == lora.LORA_LINEAR:
        return Subject(signature=signature, work=lora.work_of(dims))
    if signature.op in ("linear", "quantized_linear") and "in_features" in dims:
        attrs, shape = signature.attrs, (dims["in_features"], dims["out_features"])
        weights = weight_formats.Weights.named_in(attrs)
        work = weight_formats.product_work(*shape, attrs.get("bias", False), weights)
        return Subject(signature=signature, work=Work(**work))
    return subject
