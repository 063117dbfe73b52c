# For hosts that lack the tools: apollo run variants.toml --conda environment.yml
channels: [conda-forge, bioconda]
dependencies:
  - bwa >=0.7.17
  - samtools >=1.16
  - bcftools >=1.16
