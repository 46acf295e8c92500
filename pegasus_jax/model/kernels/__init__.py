"""Ways to compute attention. Each gives what `reference.attend` gives, up to rounding.

Queries are (B, H, T, K), and each kernel scales them; keys and values are (B, H, S, K). A bias on
the scores is (G, H, T, S), for G runs of neighbouring rows. The output for padding, and for a query
that sees no key, is finite and otherwise arbitrary.
"""
