//! Apollo's makespans beside those of HEFT, which plans offline with exact run times.

use std::path::Path;

use anyhow::Result;

use crate::{mean, on_all_cores, options, simulate};

const HOSTS: [u32; 4] = [2, 4, 8, 16];
/// In seconds, on hosts of one CPU with gigabit links. From P. Barredo and J. Puente, Natural Computing 22 (2023)
/// 615–630, CC BY 4.0.
const PUBLISHED: [(&str, [f64; 4]); 8] = [
    ("montage-chameleon-2mass-01d-001", [186.278, 100.715, 52.2701, 35.5361]),
    ("montage-chameleon-dss-125d-001", [18587.8, 9309.43, 4778.49, 2469.67]),
    ("1000genome-chameleon-4ch-250k-001", [5942.23, 2974.82, 1543.36, 817.436]),
    ("epigenomics-chameleon-hep-6seq-100k-001", [6644.54, 3525.11, 2011.4, 1260.33]),
    ("seismology-chameleon-500p-001", [144.197, 72.243, 36.223, 18.227]),
    ("cycles-chameleon-2l-1c-9p-001", [1837.49, 917.816, 476.679, 270.249]),
    ("soykb-chameleon-10fastq-20ch-001", [14699.4, 11069.1, 9356.61, 8509.8]),
    ("srasearch-chameleon-40a-003", [18883.5, 9446.35, 4744.1, 2447.07]),
];

pub fn compare(folder: &Path) -> Result<()> {
    let cells: Vec<_> =
        PUBLISHED.iter().flat_map(|(name, times)| HOSTS.iter().zip(times).map(move |cell| (name, cell))).collect();
    let ratios = on_all_cores(&cells, |(name, (hosts, published))| {
        let file = folder.join(format!("{name}.json"));
        let options = options([&*file.to_string_lossy(), "--cpus=1", &format!("--hosts={hosts}")])?;
        Ok(simulate(&options)?.makespan.secs_f64() / *published)
    })?;
    println!("\nMakespan over HEFT's\n\n| Workflow | 2 hosts | 4 | 8 | 16 |");
    for ((name, _), row) in PUBLISHED.iter().zip(ratios.chunks(HOSTS.len())) {
        println!("| {name} |{}", row.iter().map(|ratio| format!(" {ratio:.3} |")).collect::<String>());
    }
    let worst = ratios.iter().copied().fold(0.0, f64::max);
    println!("Geometric mean {:.3}, worst {worst:.3}", mean(&ratios, |ratio| ratio.ln()).exp());
    Ok(())
}
