//! Plans in the format of MSCCL++: right ones run, and wrong ones are never mended.

use burn_ccl::ReduceOperation::Mean;
use burn_ccl::plan::ExecutionPlan;
use serde_json::{Value as Json, json};

use crate::harness::{Links, assert_mentions, on_each};
use crate::plans::check;

/// `i0` is chunk 0 of the input, and `s0..2` two chunks of scratch. Capitals are the other rank's.
fn operand(word: &str) -> Json {
    let (buffer, chunks) = word.split_at(1);
    let (start, end) = chunks.split_once("..").unzip();
    let index: usize = start.unwrap_or(chunks).parse().unwrap();
    let size = end.map_or(1, |end| end.parse::<usize>().unwrap() - index);
    match "SI".find(buffer) {
        Some(id) => json!({ "buffer_id": id, "index": index, "size": size }),
        None => json!({ "type": buffer, "index": index, "size": size }),
    }
}

/// A name, then `sources > destinations`. `#1` is a channel or semaphore, `1/2` a thread block's
/// part, and `x2` a barrier's number of thread blocks. A `*` puts it into a pipeline.
fn operation(text: &str) -> Json {
    if let Some(body) = text.strip_prefix('*') {
        let pieces = json!({ "unit_size": 4096, "num_chunks": 1 });
        return json!({ "name": "pipeline", "iter_context": pieces, "ops": [operation(body)] });
    }
    let mut words = text.split_whitespace();
    let mut json = json!({
        "name": words.next(), "channel_type": "port",
        "src_buff": [], "dst_buff": [], "channel_ids": [], "semaphore_ids": [],
    });
    let (mut side, number) = ("src_buff", |digits: &str| json!(digits.parse::<u32>().unwrap()));
    for word in words {
        if word == ">" {
            side = "dst_buff";
        } else if let Some(id) = word.strip_prefix('#') {
            json["channel_ids"].as_array_mut().unwrap().push(number(id));
            json["semaphore_ids"].as_array_mut().unwrap().push(number(id));
        } else if let Some(blocks) = word.strip_prefix('x') {
            json["num_threadblocks"] = number(blocks);
        } else if let Some((part, parts)) = word.split_once('/') {
            json["tbg_info"] = json!({ "tb_id": number(part), "tbg_size": number(parts) });
        } else {
            json[side].as_array_mut().unwrap().push(operand(word));
        }
    }
    json
}

/// An all-reduce of two chunks in place, by two ranks that do the same. `|` parts thread blocks.
fn file(program: &str) -> Json {
    let block = |text: &str| {
        json!({
            "ops": text.split(';').map(|text| operation(text.trim())).collect::<Json>(),
            "channels": [{ "channel_type": "port", "channel_ids": [0, 1] }],
            "remote_buffer_refs": [{ "access_channel_type": "port", "remote_buffer_ids": [0, 1] }],
        })
    };
    let gpu = |rank: usize| {
        let peer = 1 - rank;
        json!({
            "id": rank, "input_chunks": 2, "output_chunks": 2, "scratch_chunks": 4,
            "channels": [{ "channel_type": "port", "connected_to": [peer, peer] }],
            "remote_buffers": [{ "rank": peer, "type": "s" }, { "rank": peer, "type": "i" }],
            "semaphores": [{ "init_value": 0 }],
            "threadblocks": program.split('|').map(block).collect::<Json>(),
        })
    };
    json!({
        "name": "test", "collective": "allreduce", "protocol": "Simple", "inplace": true,
        "gpus": [gpu(0), gpu(1)],
    })
}

/// Each rank puts its input into the other's scratch buffer, signals, waits and adds.
const SWAP: &str = "pws i0..2 > S0..2 #0; wait #0; re i0 s0 > o0; re i1 s1 > o1";

#[test]
fn right_plans_load_and_run() {
    let programs = [
        SWAP,
        "ppkt i0..2 > S0..2; repkt i0..2 s0..2 > i0..2",
        "cpkt i0..2 > s2..4; ppkt s2..4 > S0..2; repkt i0..2 s0..2 > i0..2",
        "*pws i0 > S0 #0; *wait #0; *re i0 s0 > i0 | pws i1 > S1 #1; wait #1; re i1 s1 > i1",
        "signal #0; wait #0; get I0..2 > s0..2; signal #0; wait #0; re i0..2 s0..2 > i0..2",
        // Each thread block has half of each chunk.
        "put i0 > S0 0/2; pws i1 > S1 0/2 #0; wait #0; re i0 s0 > i0 0/2; re i1 s1 > i1 0/2
         | put i0 > S0 1/2; pws i1 > S1 1/2 #1; wait #1; re i0 s0 > i0 1/2; re i1 s1 > i1 1/2",
        "put i0 > S0; barrier x2; signal #0; wait #0; re i0..2 s0..2 > i0..2
         | put i1 > S1; barrier x2",
        // Two thread blocks signal in any order, and a third waits for both.
        "put i0 > S0; sem_release #0 | nop; put i1 > S1; sem_release #0
         | sem_acquire #0 #0; signal #0; wait #0; re i0..2 s0..2 > i0..2",
        // Two thread blocks use one channel, one after the other.
        "pws i0 > S0 #0; wait #0; re i0 s0 > i0; sem_release #0
         | sem_acquire #0; pws i1 > S1 #0; wait #0; re i1 s1 > i1",
    ];
    let load = |program| ExecutionPlan::from_json(&file(program).to_string()).expect(program);
    let plans = programs.map(load);
    on_each(Links::Threads, 2, |comm| {
        for plan in &plans {
            check::<f32>(&comm.executor(plan).unwrap(), plan.collective(), Mean, 200_001);
        }
    });
}

#[track_caller]
fn assert_refused(file: Json, words: &[&str]) {
    assert_mentions(&ExecutionPlan::from_json(&file.to_string()), words);
}

#[test]
fn wrong_data_flow_is_refused() {
    let cases = [
        ("pws i0..2 > S0..2 #0; wait #0; re i0 s0 > i0", "has lost the term"),
        ("pws i0..2 > S1..3 #0; wait #0; copy s1..3 > s0..2; re i0..2 s0..2 > i0..2", "overlap"),
        // Thread blocks that share an operation: a part is missing, differs, or is no part.
        ("pws i0..2 > S0..2 #0; wait #0; re i0..2 s0..2 > i0..2 0/2", "has parts [0]"),
        (
            "pws i0..2 > S0..2 #0; wait #0; re i0..2 s0..2 > i0..2 0/2; re i0..2 i0..2 > i0..2 1/2",
            "twice",
        ),
        (&format!("{SWAP}; copy s0 > i0 2/2"), "has parts [2]"),
        ("pws i0..2 > S0..2 #0; wait #0; *re i0..2 s0..2 > i0..2", "its pipeline ends"),
        ("ppkt i0..2 > S0..2; signal #0; wait #0; re i0..2 s0..2 > i0..2", "for packets"),
        ("pws i0..2 > S0..2 #0; wait #0; repkt i0..2 s0..2 > i0..2", "deadlock"),
        ("glres i0..2 > i0..2", r#"("glres"): this operation needs an NVSwitch"#),
    ];
    for (program, fault) in cases {
        println!("{program}");
        assert_refused(file(program), &[fault]);
    }
}

#[test]
fn a_plan_that_is_right_only_in_a_lucky_order_is_refused() {
    let cases = [
        ("put i0..2 > S0..2; re i0..2 s0..2 > i0..2", "races with"),
        ("signal #0; put i0..2 > S0..2; wait #0; re i0..2 s0..2 > i0..2", "races with"),
        ("signal #0; wait #0; get I0..2 > s0..2; re i0..2 s0..2 > i0..2", "races with"),
        ("pws i0..2 > S0..2 #0; wait #0 | nop; nop; nop; re i0..2 s0..2 > i0..2", "races with"),
        // The second thread block's signal may be the one that ends the first wait.
        (
            "pws i0 > S0 #0; wait #0; re i0 s0 > i0; wait #0; sem_acquire #0; re i1 s1 > i1
             | copy i1 > s3; put s3 > S1; signal #0; sem_release #0",
            "over chunk 0 of the Scratch buffer",
        ),
        // Only the first part waits.
        (
            "pws i0..2 > S0..2 #0; wait #0; re i0..2 s0..2 > i0..2 0/2 | re i0..2 s0..2 > i0..2 1/2",
            "races with",
        ),
        ("get I0..2 > s0..2; signal #0; wait #0; re i0..2 s0..2 > i0..2", "before that rank has"),
        (
            "pws i0..2 > S0..2 #0; wait #0; re i0..2 s0..2 > s2..4; signal #0; wait #0;
             put s2..4 > I0..2",
            "after that rank has finished",
        ),
        ("pws i0..2 > S0..2 #0; signal #0; wait #0; re i0..2 s0..2 > i0..2", "do not pair up"),
        ("put i1 > S1; *pws i0 > S0 #0; wait #0; re i0..2 s0..2 > i0..2", "do not pair up"),
        (&format!("{SWAP}; barrier x1 | barrier x1"), "2 thread blocks reach this barrier for 1"),
        (&format!("{SWAP}; sem_release #1"), "there is no semaphore 1"),
        (&SWAP.replace("wait #0", "wait #0 #0"), "deadlock"),
        (&SWAP.replace("pws", "put"), r#"rank 0, thread block 0, step 1 ("wait"): deadlock"#),
    ];
    for (program, fault) in cases {
        println!("{program}");
        assert_refused(file(program), &[fault]);
    }
}

#[test]
fn no_field_that_changes_the_meaning_is_ignored() {
    let sum = "/gpus/1/threadblocks/0/ops/2";
    let cases = [
        (sum, "reduce_op", json!("min"), r#"both "sum" and "min""#),
        (&format!("{sum}/src_buff/1"), "buffer_id", json!(0), "names no buffer, or two"),
        ("/gpus/1", "id", json!(0), "place 1 has the id 0"),
        ("/gpus/1/threadblocks/0", "id", json!(3), "has the id 3"),
        ("", "protocol", json!("LL128"), r#""LL128" is unknown"#),
    ];
    for (object, field, value, fault) in cases {
        let mut file = file(SWAP);
        file.pointer_mut(object).unwrap()[field] = value;
        assert_refused(file, &[fault]);
    }
}

#[test]
fn a_sum_of_two_different_chunks_on_one_rank_alone_is_refused() {
    let mut file = file(SWAP);
    file["gpus"][1]["threadblocks"][0]["ops"][2] = operation("re i1 s0 > o0");
    assert_refused(file, &["rank 1, thread block 0, step 2", "mixes the data of chunks 0 and 1"]);
}
