# The best that the device does natively: bf16, else fp16 on a GPU and fp32 on a CPU.
compute: auto     # the type of matrix products; bf16 and fp16 use autocast
weights: fp32
tf32: auto        # TF32 for what stays in fp32; auto: where the device has it
fp8_width: null   # run linear layers whose sides are both at least this wide in float8
