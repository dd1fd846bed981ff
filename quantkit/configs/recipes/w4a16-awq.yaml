# Channel scales and clipping only: every weight goes to its nearest code.
method: awq
bits: 4
